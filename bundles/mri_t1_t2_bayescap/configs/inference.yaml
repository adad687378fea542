# T1 to T2 translation with BayesCap: maps and a decision for new cases.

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
spatial_dims: 2
roi_size: 64
in_channels: 1
width: 16
pixdim: auto
method: bayescap
cap: small
use_features: true
sample_seed: 0

job: {_target_: uqmed.workflow.current_job}
initialize: [$@job.check()]
run: [$@job.run()]

# From here to the reader, train.yaml has to say the same.
network_settings: [spatial_dims, roi_size, in_channels, width, pixdim]
network_def:
  _target_: SegResNet
  spatial_dims: "@spatial_dims"
  in_channels: "@in_channels"
  out_channels: 1
  init_filters: "@width"
  blocks_down: [1, 2, 2]
  blocks_up: [1, 1]
  norm: batch
method_settings: [method, cap, use_features, sample_seed]
task: {_target_: uqmed.tasks.Regression, data_range: 1.0, failure_level: 28.0}
window: {_target_: uqmed.inferers.Windows, spatial_dims: "@spatial_dims", roi_size: "@roi_size"}
methods:
  bayescap: {_target_: uqmed.inferers.BayesCapInferer, cap: "@cap", use_features: "@use_features", window: "@window"}
  # The paper's baselines
  tta_noise: {_target_: uqmed.inferers.NoiseTTAInferer, seed: "@sample_seed", window: "@window"}
  tta_affine: {_target_: uqmed.inferers.AffineTTAInferer, seed: "@sample_seed", window: "@window"}
  tta_corruption: {_target_: uqmed.inferers.CorruptionTTAInferer, seed: "@sample_seed", window: "@window"}
  tta_all: {_target_: uqmed.inferers.FullTTAInferer, seed: "@sample_seed", window: "@window"}
  dropout: {_target_: uqmed.inferers.DropoutInferer, seed: "@sample_seed", window: "@window"}
  dropout_tta: {_target_: uqmed.inferers.DropoutTTAInferer, seed: "@sample_seed", window: "@window"}
  scratch_gaussian: {_target_: uqmed.inferers.ScratchGaussianInferer, window: "@window"}
  scratch_generalized: {_target_: uqmed.inferers.ScratchGeneralizedInferer, window: "@window"}
inferer: $@methods[@method]
network: $@network_def.to(@device)
model: {_target_: uqmed.model.UncertaintyModel, network: "@network", task: "@task", inferer: "@inferer"}
limits: $@job.limits
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: uqmed.transforms.MatchChannelsd, keys: image, channels: "@in_channels"}
    - {_target_: Orientationd, keys: image, axcodes: RAS, labels: null}
    - {_target_: uqmed.transforms.Respaced, keys: image, pixdim: "@pixdim"}
    - {_target_: ScaleIntensityRangePercentilesd, keys: image, lower: 0, upper: 99.5, b_min: 0, b_max: 1, channel_wise: true}
    - {_target_: DivisiblePadd, keys: image, k: "$[4] * @spatial_dims + [1] * (3 - @spatial_dims)"}
reader:
  _target_: uqmed.datasets.CaseReader
  preprocessing: "@preprocessing"
  labels: image
  label_preprocessing: {_target_: ScaleIntensity}
  limits: "@limits"

dataset: {_target_: uqmed.datasets.CaseSet, data: $@job.cases("new"), reader: "@reader", labelled: false}
report: {_target_: uqmed.handlers.ReportWriter, model: "@model", output_dir: $@job.output_dir, facts: $@job.facts, notes: $@job.all_notes}
handlers:
  - {_target_: uqmed.handlers.MapWriter, model: "@model", output_dir: $@job.output_dir, name: T2, dicom: "@write_dicom"}
  - {_target_: uqmed.handlers.TableWriter, model: "@model", output_dir: $@job.output_dir}
  - "@report"
  - {_target_: uqmed.handlers.Progress, title: Predicting}
evaluator: {_target_: uqmed.engines.CaseEvaluator, model: "@model", dataset: "@dataset", val_handlers: "@handlers", scrub: $@job.pseudonyms.scrub, settings: $@job.fingerprint, overwrite: "@overwrite"}
