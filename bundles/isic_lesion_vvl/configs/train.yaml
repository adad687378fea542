# Skin lesion segmentation with variational visible layers: the stages train, fit, calibrate and evaluate.
# Any setting is an option too, as in --max_epochs 20.

dataset_dir: null               # ISIC 2017 or 2018 as downloaded, or a dataset.csv
output_dir: uqmed_run           # everything is written below it
ckpt_dir: null                  # a model folder to start from, or "shipped"
stages: [train, fit, calibrate, evaluate]

# Training
max_epochs: 50                  # bounds fit too
fit_epochs: 1
batch_size: 16
learning_rate: 0.005
fit_learning_rate: 0.001
weight_decay: 0.01
val_interval: 2
patience: null                  # stop after this many epochs without a better validation; null: never
fit_split: train                # or val, where the network has overfitted its training patients
schedule: cosine                # of the learning rates; or steps, or constant

# The model. These are stored with the weights, so later stages need not repeat them.
in_channels: 3
classes: 2                      # with the background
filters: [16, 32, 48, 64, 96, 96]  # of the U-Net's levels
image_size: [96, 128]           # the rows and columns that pictures are resized to
method: vvl                     # or last_layer, which takes one pass of the network
layers: both                    # first, last, both, or a list of names
scheme: frozen                  # the backbone after training: frozen or trainable; or joint, from new weights
samples: 5
sample_seed: 0                  # of what a method draws when it predicts
sigma: null                     # as a share of the layers' weights; null: chosen on val
use_mean: false                 # the masks of the mean probabilities, in place of the network's own

# What calibrate promises. null keeps what the model was calibrated with, and at first takes the value named here.
alpha: null                     # the loss that the bounds allow; 0.1
form: null                      # mean; or high_probability (1 - delta), or patient_share (share)
delta: null                     # 0.1
share: null                     # 0.9
per_site: null                  # whether each site gets thresholds of its own; false
failure_threshold: null         # a Dice below this is a failure; 0.7
escape_rate: null               # the share of cases that may be both failures and accepted; 0.05
failure_rate: null              # in its place: the share of failures among accepted cases, certified

# Running
device: auto                    # cuda where there is one, else cpu
amp: null                       # whether training runs in bfloat16; null: on a GPU that has it
compile: false                  # whether training runs through torch.compile
seed: 0
split: null                     # all: calibrate or evaluate takes every row
overwrite: false                # whether trained weights in output_dir/models may be replaced
save_images: false              # whether evaluate writes maps too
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

train:
  preprocessing:
    _target_: Compose
    transforms:
      - {_target_: RandFlipd, keys: [image, label], prob: 0.5, spatial_axis: 0}
      - {_target_: RandFlipd, keys: [image, label], prob: 0.5, spatial_axis: 1}
      - _target_: RandAffined
        keys: [image, label]
        prob: 0.8
        rotate_range: [3.14]
        scale_range: [0.25, 0.25]
        translate_range: [10, 10]
        mode: [bilinear, nearest]
        spatial_size: "@image_size"
        cache_grid: true
      - {_target_: RandAdjustContrastd, keys: image, prob: 0.5, gamma: [0.7, 1.3], retain_stats: true}
      - {_target_: RandScaleIntensityd, keys: image, prob: 0.8, factors: 0.2, channel_wise: true}
      - {_target_: RandShiftIntensityd, keys: image, prob: 0.8, offsets: 0.2, channel_wise: true}
  dataset:
    _target_: uqmed.datasets.TrainingSet
    data: $@job.training_cases
    reader: "@reader"
    transform: "@train::preprocessing"
    spatial_dims: 2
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
  loss: {_target_: DiceCELoss, softmax: true, to_onehot_y: true, include_background: false}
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
    spatial_dims: 2
    repeat: false
    cache_gb: $@cache_gb / 4
    cache_dir: $@job.output_dir
  dataloader: {_target_: DataLoader, dataset: "@validate::dataset", batch_size: "@batch_size"}
  key_metric:
    dice: {_target_: uqmed.handlers.MeanScore, score: $@task.raw_quality}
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
    - {_target_: uqmed.handlers.MapWriter, model: "@model", output_dir: $@job.output_dir, name: Lesion, _disabled_: $not @save_images}
    - {_target_: uqmed.handlers.TableWriter, model: "@model", output_dir: $@job.output_dir}
    - {_target_: uqmed.handlers.ReportWriter, model: "@model", output_dir: $@job.output_dir, facts: $@job.facts, notes: $@job.all_notes}
    - {_target_: uqmed.handlers.Progress, title: Evaluating}
  evaluator: {_target_: uqmed.engines.CaseEvaluator, model: "@model", dataset: "@evaluate::dataset", val_handlers: "@evaluate::handlers", scrub: $@job.pseudonyms.scrub}
