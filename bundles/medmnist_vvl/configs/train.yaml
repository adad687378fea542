# Classification with variational visible layers: the stages train, fit, calibrate and evaluate.
# Any setting is an option too, as in --max_epochs 20.

dataset_dir: null               # a MedMNIST .npz file, a folder of pictures for each class, or a dataset.csv
output_dir: uqmed_run           # everything is written below it
ckpt_dir: null                  # a model folder to start from
stages: [train, fit, calibrate, evaluate]

# Training
max_epochs: 22                  # bounds fit too
fit_epochs: 1
batch_size: 32
learning_rate: 0.003
fit_learning_rate: 0.001
weight_decay: 0.1
val_interval: 2
patience: null                  # stop after this many epochs without a better validation; null: never
fit_split: train                # or val, where the network has overfitted its training patients
schedule: cosine                # of the learning rates; or steps, or constant
flips_and_turns: 0.5            # the chance of a flip, and of a turn by 90°; 0 where left, right or up matter

# The model. These are stored with the weights, so later stages need not repeat them.
class_names: auto               # in the order of the network's outputs; auto: the data's
multi_label: auto               # whether a case can have several classes, or none
in_channels: auto
spatial_dims: auto
image_side: auto                # that images are resized to; auto: their own, but from 28 to 64
eight_bit: auto                 # true keeps the brightness of values from 0 to 255; false standardises each image
width: 16                       # of ResNet-18's first level, which has 64 at full size
stem_kernel: 5                  # of its first convolution; 7, with pooling after it, suits large images
stem_stride: 2
stem_pooling: false
method: vvl                     # or last_layer, which takes one pass of the network
layers: both                    # first, last, both, or a list of names
scheme: frozen                  # the backbone after training: frozen or trainable; or joint, from new weights
samples: 5
sample_seed: 0                  # of what a method draws when it predicts
sigma: null                     # as a share of the layers' weights; null: chosen on val
use_mean: false                 # the classes of the mean probabilities, in place of the network's own

# What calibrate promises. null keeps what the model was calibrated with, and at first takes the value named here.
alpha: null                     # the loss that the bounds allow; 0.1
form: null                      # mean; or high_probability (1 - delta), or patient_share (share)
delta: null                     # 0.1
share: null                     # 0.9
per_site: null                  # whether each site gets thresholds of its own; false
failure_threshold: null         # none, as a failure is a wrong answer
escape_rate: null               # the share of cases that may be both failures and accepted; 0.05
failure_rate: null              # in its place: the share of failures among accepted cases, certified

# Running
device: auto                    # cuda where there is one, else cpu
amp: null                       # whether training runs in bfloat16; null: on a GPU that has it
compile: false                  # whether training runs through torch.compile
seed: 0
split: null                     # all: calibrate or evaluate takes every row
overwrite: false                # whether trained weights in output_dir/models may be replaced
num_workers: 0                  # processes that augment
cache_gb: 2.0                   # training data beyond this is cached on disk
note: ""                        # a sentence for the report
tracking_uri: null              # MLflow's store; null: output_dir/mlflow.db
experiment: uqmed
share_private: false            # whether an MLflow server gets paths, case ids and images
compare: {}                     # what uqmed compare runs by default, as in paper.yaml
max_voxels: 600000000           # a file that claims more is refused unread
max_pixels: 100000000
max_table_bytes: 100000000
bundle_root: .

imports: [$import operator]
job: {_target_: uqmed.workflow.current_job}
initialize: [$@job.check()]
run: [$@job.run()]

# From here to the reader, inference.yaml has to say the same.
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

train:
  preprocessing:
    _target_: Compose
    transforms:
      - {_target_: RandFlipd, keys: image, prob: "@flips_and_turns", spatial_axis: 1}
      - {_target_: RandRotate90d, keys: image, prob: "@flips_and_turns", max_k: 1}
      - {_target_: RandFlipd, keys: image, prob: "@flips_and_turns", spatial_axis: 0}
  dataset:
    _target_: uqmed.datasets.TrainingSet
    data: $@job.training_cases
    reader: "@reader"
    transform: "@train::preprocessing"
    spatial_dims: "@dims"
    cache_gb: "@cache_gb"
    cache_dir: $@job.output_dir
  dataloader:
    _target_: DataLoader
    dataset: "@train::dataset"
    batch_size: "@batch_size"
    shuffle: $len(@train::dataset) > 0
    num_workers: "@num_workers"
    pin_memory: $@device != "cpu"
  inferer: {_target_: uqmed.engines.TrainingPass, amp: "@amp", compile: "@compile"}
  loss: $@task.likelihood
  optimizer: {_target_: torch.optim.AdamW, params: $@network.parameters(), lr: "@learning_rate", weight_decay: "@weight_decay"}
  handlers:
    - {_target_: ValidationHandler, validator: "@validate::evaluator", interval: "@val_interval"}
    - {_target_: uqmed.handlers.KeepBest, validator: "@validate::evaluator", patience: "@patience"}
    - {_target_: uqmed.handlers.ClipGradients}
    - {_target_: uqmed.handlers.Progress, title: Training, validator: "@validate::evaluator"}
    - {_target_: uqmed.handlers.MLFlowHandler, tracker: $@job.tracker, prefix: train}
    - {_target_: uqmed.handlers.Schedule, kind: "@schedule"}
    - {_target_: uqmed.handlers.Resume, path: $@job.checkpoint("train"), validator: "@validate::evaluator", seed: "@seed"}
  trainer:
    _target_: SupervisedTrainer
    device: "@device"
    max_epochs: "@max_epochs"
    train_data_loader: "@train::dataloader"
    network: "@network"
    inferer: "@train::inferer"
    loss_function: "@train::loss"
    optimizer: "@train::optimizer"
    train_handlers: "@train::handlers"
    non_blocking: true
    decollate: false

validate:
  dataset:
    _target_: uqmed.datasets.TrainingSet
    data: $@job.cases("val")
    reader: "@reader"
    spatial_dims: "@dims"
    repeat: false
    cache_gb: $@cache_gb / 4
    cache_dir: $@job.output_dir
  dataloader: {_target_: DataLoader, dataset: "@validate::dataset", batch_size: "@batch_size"}
  key_metric:
    soft_accuracy: {_target_: uqmed.handlers.MeanScore, score: $@task.soft_accuracy}
    accuracy: {_target_: uqmed.handlers.MeanScore, score: $@task.raw_quality}
  handlers:
    - {_target_: uqmed.handlers.MLFlowHandler, tracker: $@job.tracker, prefix: val}
  evaluator:
    _target_: SupervisedEvaluator
    device: "@device"
    val_data_loader: "@validate::dataloader"
    network: "@network"
    key_val_metric: "@validate::key_metric"
    val_handlers: "@validate::handlers"
    decollate: false

fit:
  # A method that trains a network from new weights takes the settings of train.
  epochs: $@max_epochs if @inferer.from_scratch else min(@fit_epochs, @max_epochs)
  rate: $@learning_rate if @inferer.from_scratch else @fit_learning_rate
  decay: $@weight_decay if @inferer.from_scratch else 0
  network: {_target_: uqmed.engines.Trainable, model: "@model"}
  dataloader:
    _target_: DataLoader
    dataset: $@train::dataset if @fit_split == "train" else @validate::dataset
    batch_size: "@batch_size"
    shuffle: $len(@train::dataset) > 0
    num_workers: "@num_workers"
    pin_memory: $@device != "cpu"
  loss: $@inferer.default_loss(@train::loss if @inferer.trains_backbone else @task.likelihood)
  optimizer: {_target_: torch.optim.AdamW, params: $@inferer.parameter_groups(), lr: "@fit::rate", weight_decay: "@fit::decay"}
  evaluator:
    _target_: SupervisedEvaluator
    device: "@device"
    val_data_loader: "@validate::dataloader"
    network: "@fit::network"
    key_val_metric:
      loss: {_target_: uqmed.handlers.MeanScore, score: "@fit::loss"}
    metric_cmp_fn: $operator.lt
    val_handlers:
      - {_target_: uqmed.handlers.MLFlowHandler, tracker: $@job.tracker, prefix: fit_val}
    decollate: false
  handlers:
    - {_target_: ValidationHandler, validator: "@fit::evaluator", interval: "@val_interval"}
    - {_target_: uqmed.handlers.KeepBest, validator: "@fit::evaluator", patience: "@patience"}
    - {_target_: uqmed.handlers.ClipGradients}
    - {_target_: uqmed.handlers.Progress, title: Fitting, validator: "@fit::evaluator"}
    - {_target_: uqmed.handlers.MLFlowHandler, tracker: $@job.tracker, prefix: fit}
    - {_target_: uqmed.handlers.Schedule, kind: "@schedule"}
    - {_target_: uqmed.handlers.Resume, path: $@job.checkpoint("fit"), validator: "@fit::evaluator", seed: "@seed"}
  trainer:
    _target_: SupervisedTrainer
    device: "@device"
    max_epochs: "@fit::epochs"
    train_data_loader: "@fit::dataloader"
    network: "@fit::network"
    inferer: "@train::inferer"
    loss_function: "@fit::loss"
    optimizer: "@fit::optimizer"
    train_handlers: "@fit::handlers"
    non_blocking: true
    decollate: false

calibration_settings: [alpha, form, delta, share, per_site, failure_threshold, escape_rate, failure_rate]
calibrate:
  calibrator:
    _target_: uqmed.engines.Calibrator
    model: "@model"
    guarantee:
      {_target_: uqmed.calibration.Guarantee, alpha: "@alpha", form: "@form", delta: "@delta", share: "@share", per_site: "@per_site"}
    triage:
      {_target_: uqmed.calibration.TriageRule, failure_threshold: "@failure_threshold", escape_rate: "@escape_rate", failure_rate: "@failure_rate", delta: "@delta"}

evaluate:
  dataset: {_target_: uqmed.datasets.CaseSet, data: $@job.cases("test"), reader: "@reader"}
  handlers:
    - {_target_: uqmed.handlers.TableWriter, model: "@model", output_dir: $@job.output_dir}
    - {_target_: uqmed.handlers.ReportWriter, model: "@model", output_dir: $@job.output_dir, facts: $@job.facts, notes: $@job.all_notes}
    - {_target_: uqmed.handlers.Progress, title: Evaluating}
  evaluator: {_target_: uqmed.engines.CaseEvaluator, model: "@model", dataset: "@evaluate::dataset", val_handlers: "@evaluate::handlers", scrub: $@job.pseudonyms.scrub}
