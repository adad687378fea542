# Restoration with BayesCap: maps and a decision for new cases.

dataset_dir: null               # degraded images or DICOM series in any folders, or a dataset.csv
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
degradation: super_resolution
paired: false
factor: 4
blur_length: 15.0
hole_width: 12.0
hole_share: 0.15
crop_size: 0
spatial_dims: 2
roi_size: 64
in_channels: auto
width: 16
method: bayescap
cap: small
use_features: true
sample_seed: 0

job: {_target_: uqmed.workflow.current_job}
initialize: [$@job.check()]
run: [$@job.run()]

# From here to the reader, train.yaml has to say the same.
network_settings: [degradation, factor, blur_length, hole_width, hole_share, trained_on_pairs, spatial_dims, roi_size, in_channels, width]
trained_on_pairs: "@paired"
# Whether the files hold clean images to be degraded. Those of infer never do.
simulate: $not (@paired or @trained_on_pairs or @degradation in ("pairs", None) or "infer" in @stages)
needs_labels: $not @simulate and "infer" not in @stages
degradations:
  super_resolution: {_target_: uqmed.transforms.LowResolutiond, factor: "@factor", source: label, spatial_dims: "@spatial_dims"}
  motion_blur: {_target_: uqmed.transforms.MotionBlurd, length: "@blur_length", source: label, spatial_dims: "@spatial_dims"}
  inpainting: {_target_: uqmed.transforms.Holesd, width: "@hole_width", share: "@hole_share", source: label, spatial_dims: "@spatial_dims"}
  pairs: null
degrader: $@degradations[@degradation or "pairs"]
channels: $1 if @in_channels == "auto" else @in_channels
network_def:
  _target_: uqmed.networks.RestorationNet
  spatial_dims: "@spatial_dims"
  channels: "@channels"
  width: "@width"
  masked: $@degradation == "inpainting"
method_settings: [method, cap, use_features, sample_seed]
task: {_target_: uqmed.tasks.Restoration}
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
    - {_target_: uqmed.transforms.SliceLastd, keys: image}
reader:
  _target_: uqmed.datasets.DegradedReader
  preprocessing: "@preprocessing"
  degradation: "@degrader"
  simulate: "@simulate"
  channels: "@channels"
  crop_size: "@crop_size"
  limits: "@limits"

dataset: {_target_: uqmed.datasets.CaseSet, data: $@job.cases("new"), reader: "@reader", labelled: false}
report: {_target_: uqmed.handlers.ReportWriter, model: "@model", output_dir: $@job.output_dir, facts: $@job.facts | @reader.facts, notes: $@job.all_notes}
handlers:
  - {_target_: uqmed.handlers.RestoredMapWriter, model: "@model", output_dir: $@job.output_dir, name: Restoration, dicom: "@write_dicom"}
  - {_target_: uqmed.handlers.TableWriter, model: "@model", output_dir: $@job.output_dir}
  - "@report"
  - {_target_: uqmed.handlers.Progress, title: Predicting}
evaluator: {_target_: uqmed.engines.CaseEvaluator, model: "@model", dataset: "@dataset", val_handlers: "@handlers", scrub: $@job.pseudonyms.scrub, settings: $@job.fingerprint, overwrite: "@overwrite"}
