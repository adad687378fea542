# Classification with variational visible layers: a set of classes and a decision for new cases.

dataset_dir: null               # images or DICOM series in any folders, a dataset.csv, or a MedMNIST file
output_dir: uqmed_run           # everything is written below it
ckpt_dir: null                  # a model folder; null: output_dir/models
stages: [infer]

# Running
device: auto                    # cuda where there is one, else cpu
seed: 0
split: null                     # a split's name takes only its rows
overwrite: false                # whether another model's results in output_dir move to earlier/
note: ""                        # a sentence for the report
tracking_uri: null              # MLflow's store; null: output_dir/mlflow.db
experiment: uqmed
share_private: false            # whether an MLflow server gets paths, case ids and images
max_voxels: 600000000           # a file that claims more is refused unread
max_pixels: 100000000
max_table_bytes: 100000000
bundle_root: .

# The model folder's own values replace these.
class_names: auto
multi_label: auto
in_channels: auto
spatial_dims: auto
image_side: auto
eight_bit: auto
width: 16
stem_kernel: 5
stem_stride: 2
stem_pooling: false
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
network_settings:
  [class_names, multi_label, in_channels, spatial_dims, image_side, eight_bit, width, stem_kernel, stem_stride, stem_pooling]
# Until the data has been read, auto stands for DermaMNIST's values.
names: {_target_: uqmed.workflow.class_names, setting: "@class_names"}
channels: $3 if @in_channels == "auto" else @in_channels
dims: $2 if @spatial_dims == "auto" else @spatial_dims
side: $28 if @image_side == "auto" else @image_side
network_def:
  _target_: ResNet
  block: basic
  layers: [2, 2, 2, 2]
  block_inplanes: $[@width, 2 * @width, 4 * @width, 8 * @width]
  spatial_dims: "@dims"
  n_input_channels: "@channels"
  num_classes: $len(@names or range(7))
  conv1_t_size: "@stem_kernel"
  conv1_t_stride: "@stem_stride"
  no_max_pool: $not @stem_pooling
method_settings: [method, layers, scheme, samples, sigma, use_mean, sample_seed]
activation: $"sigmoid" if @multi_label is True else None
task: {_target_: uqmed.tasks.Classification, class_names: "@names", activation: "@activation"}
window: null                    # a classifier sees the whole image
methods:
  vvl:
    _target_: uqmed.inferers.VVLInferer
    layers: "@layers"
    scheme: "@scheme"
    samples: "@samples"
    seed: "@sample_seed"
    sigma: "@sigma"
    use_mean: "@use_mean"
    activation: "@activation"
    window: "@window"
  last_layer: {_target_: uqmed.inferers.LastLayerInferer, samples: "@samples", seed: "@sample_seed", sigma: "@sigma", use_mean: "@use_mean", activation: "@activation", window: "@window"}
  # The paper's baselines
  plain: {_target_: uqmed.inferers.PlainInferer, activation: "@activation", window: "@window"}
  ensemble: {_target_: uqmed.inferers.EnsembleInferer, activation: "@activation", window: "@window"}
  mean_field: {_target_: uqmed.inferers.MeanFieldInferer, seed: "@sample_seed", samples: "@samples", sigma: "@sigma", activation: "@activation", window: "@window"}
  sparse_vi: {_target_: uqmed.inferers.SparseInferer, seed: "@sample_seed", samples: "@samples", sigma: "@sigma", activation: "@activation", window: "@window"}
inferer: $@methods[@method]
network: $@network_def.to(@device)
model: {_target_: uqmed.model.UncertaintyModel, network: "@network", task: "@task", inferer: "@inferer"}
limits: $@job.limits
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: uqmed.transforms.MatchChannelsd, keys: image, channels: "@channels"}
    - {_target_: Orientationd, keys: image, axcodes: PLS, labels: null, _disabled_: $@dims == 2}
    - {_target_: Resized, keys: image, spatial_size: "$[@side, @side, @side if @dims == 3 else -1]", mode: area}
    - {_target_: ScaleIntensityRanged, keys: image, a_min: 0, a_max: 255, b_min: -2, b_max: 2, _disabled_: $not @eight_bit}
    - {_target_: NormalizeIntensityd, keys: image, channel_wise: true, _disabled_: $bool(@eight_bit)}
reader:
  _target_: uqmed.datasets.ClassReader
  preprocessing: "@preprocessing"
  class_names: "@names"
  multi_label: "@multi_label"
  spatial_dims: "@dims"
  limits: "@limits"

dataset: {_target_: uqmed.datasets.CaseSet, data: $@job.cases("new"), reader: "@reader", labelled: false}
report: {_target_: uqmed.handlers.ReportWriter, model: "@model", output_dir: $@job.output_dir, facts: $@job.facts, notes: $@job.all_notes}
handlers:
  - {_target_: uqmed.handlers.TableWriter, model: "@model", output_dir: $@job.output_dir}
  - "@report"
  - {_target_: uqmed.handlers.Progress, title: Predicting}
evaluator: {_target_: uqmed.engines.CaseEvaluator, model: "@model", dataset: "@dataset", val_handlers: "@handlers", scrub: $@job.pseudonyms.scrub, settings: $@job.fingerprint, overwrite: "@overwrite"}
