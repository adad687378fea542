# Skin lesion segmentation with variational visible layers: maps and a decision for new cases.

dataset_dir: null               # images or DICOM series in any folders, or a dataset.csv
output_dir: uqmed_run           # everything is written below it
ckpt_dir: null                  # a model folder; null: output_dir/models, else the shipped one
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
in_channels: 3
classes: 2
filters: [16, 32, 48, 64, 96, 96]
image_size: [96, 128]
method: vvl
layers: both
scheme: frozen
samples: 5
sample_seed: 0
sigma: null
use_mean: false

job: {_target_: uqmed.workflow.current_job}
initialize: [$@job.check()]
run: [$@job.run()]

# From here to the reader, train.yaml has to say the same.
network_settings: [in_channels, classes, filters, image_size]
network_def:
  _target_: UNet
  spatial_dims: 2
  in_channels: "@in_channels"
  out_channels: "@classes"
  channels: "@filters"
  strides: $[2] * (len(@filters) - 1)
  num_res_units: 2
  norm: batch
  act: relu
method_settings: [method, layers, scheme, samples, sigma, use_mean, sample_seed]
task: {_target_: uqmed.tasks.Segmentation}
window: {_target_: uqmed.inferers.Windows, spatial_dims: 2}
methods:
  vvl:
    _target_: uqmed.inferers.VVLInferer
    layers: "@layers"
    scheme: "@scheme"
    samples: "@samples"
    seed: "@sample_seed"
    sigma: "@sigma"
    use_mean: "@use_mean"
    window: "@window"
  last_layer: {_target_: uqmed.inferers.LastLayerInferer, samples: "@samples", seed: "@sample_seed", sigma: "@sigma", use_mean: "@use_mean", window: "@window"}
  # The paper's baselines
  plain: {_target_: uqmed.inferers.PlainInferer, window: "@window"}
  ensemble: {_target_: uqmed.inferers.EnsembleInferer, window: "@window"}
  mean_field: {_target_: uqmed.inferers.MeanFieldInferer, seed: "@sample_seed", samples: "@samples", sigma: "@sigma", window: "@window"}
  sparse_vi: {_target_: uqmed.inferers.SparseInferer, seed: "@sample_seed", samples: "@samples", sigma: "@sigma", window: "@window"}
inferer: $@methods[@method]
network: $@network_def.to(@device)
model: {_target_: uqmed.model.UncertaintyModel, network: "@network", task: "@task", inferer: "@inferer"}
limits: $@job.limits
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: uqmed.transforms.MatchChannelsd, keys: image, channels: "@in_channels"}
    - {_target_: Orientationd, keys: image, axcodes: PLS, labels: null}
    - {_target_: Resized, keys: image, spatial_size: "$@image_size + [-1]", mode: area}
    - {_target_: NormalizeIntensityd, keys: image, channel_wise: true}
reader:
  _target_: uqmed.datasets.CaseReader
  preprocessing: "@preprocessing"
  labels: mask
  classes: "@classes"
  limits: "@limits"

dataset: {_target_: uqmed.datasets.CaseSet, data: $@job.cases("new"), reader: "@reader", labelled: false}
report: {_target_: uqmed.handlers.ReportWriter, model: "@model", output_dir: $@job.output_dir, facts: $@job.facts, notes: $@job.all_notes}
handlers:
  - {_target_: uqmed.handlers.MapWriter, model: "@model", output_dir: $@job.output_dir, name: Lesion, dicom: "@write_dicom"}
  - {_target_: uqmed.handlers.TableWriter, model: "@model", output_dir: $@job.output_dir}
  - "@report"
  - {_target_: uqmed.handlers.Progress, title: Predicting}
evaluator: {_target_: uqmed.engines.CaseEvaluator, model: "@model", dataset: "@dataset", val_handlers: "@handlers", scrub: $@job.pseudonyms.scrub, settings: $@job.fingerprint, overwrite: "@overwrite"}
