# Uncertainty for stored predictions, with no network: maps and a decision for new cases.

dataset_dir: null               # a dataset.csv with the column prediction
output_dir: uqmed_run           # everything is written below it
ckpt_dir: null                  # a model folder; null: output_dir/models
stages: [infer]

# Running
device: auto                    # cuda where there is one, else cpu
seed: 0
split: null                     # a split's name takes only its rows
overwrite: false                # whether another model's results in output_dir move to earlier/
write_dicom: true               # whether DICOM input also gives DICOM objects
note: ""                        # a sentence for the report
tracking_uri: null              # MLflow's store; null: output_dir/mlflow.db
experiment: uqmed
share_private: false            # whether an MLflow server gets paths, case ids and images
max_voxels: 600000000           # a file that claims more is refused unread
max_pixels: 100000000
max_table_bytes: 100000000
bundle_root: .

# The model folder's own values replace these.
task: auto
predictions: auto
classes: auto
in_channels: auto
spatial_dims: auto
roi_size: 96

job: {_target_: uqmed.workflow.current_job}
initialize: [$@job.check()]
run: [$@job.run()]

# From here to the reader, train.yaml has to say the same.
network_settings: [task, predictions, classes, in_channels, spatial_dims, roi_size]
network_def: {_target_: uqmed.networks.StoredOutput, in_channels: "@in_channels", predictions: "@predictions", classes: "@classes"}
network: "@network_def"
method_settings: []
window: {_target_: uqmed.inferers.Windows, spatial_dims: "@spatial_dims", roi_size: "@roi_size"}
tasks:
  segmentation: {_target_: uqmed.tasks.Segmentation}
  regression: {_target_: uqmed.tasks.Regression}
  auto: "@tasks::segmentation"  # until the data has been read
inferers:
  segmentation: {_target_: uqmed.inferers.ErrorCapInferer, window: "@window"}
  regression: {_target_: uqmed.inferers.BayesCapInferer, window: "@window"}
  auto: "@inferers::segmentation"
inferer: $@inferers[@task]
model: {_target_: uqmed.model.UncertaintyModel, network: "@network", task: "$@tasks[@task]", inferer: "@inferer", device: "@device"}
limits: $@job.limits
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: uqmed.transforms.MatchChannelsd, keys: image, channels: "@in_channels"}
    - {_target_: Orientationd, keys: image, axcodes: RAS, labels: null}
    - {_target_: NormalizeIntensityd, keys: image, channel_wise: true}
reader:
  _target_: uqmed.datasets.StoredReader
  preprocessing: "@preprocessing"
  predictions: "@predictions"
  classes: "@classes"
  limits: "@limits"

dataset: {_target_: uqmed.datasets.CaseSet, data: $@job.cases("new"), reader: "@reader", labelled: false}
report: {_target_: uqmed.handlers.ReportWriter, model: "@model", output_dir: $@job.output_dir, facts: $@job.facts, notes: $@job.all_notes}
handlers:
  - {_target_: uqmed.handlers.MapWriter, model: "@model", output_dir: $@job.output_dir, name: Prediction, dicom: "@write_dicom"}
  - {_target_: uqmed.handlers.TableWriter, model: "@model", output_dir: $@job.output_dir}
  - "@report"
  - {_target_: uqmed.handlers.Progress, title: Predicting}
evaluator: {_target_: uqmed.engines.CaseEvaluator, model: "@model", dataset: "@dataset", val_handlers: "@handlers", scrub: $@job.pseudonyms.scrub, settings: $@job.fingerprint, overwrite: "@overwrite"}
