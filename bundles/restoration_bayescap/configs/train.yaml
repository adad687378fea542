# Restoration with BayesCap: the stages train, fit, calibrate and evaluate.
# Any setting is an option too, as in --max_epochs 20.

dataset_dir: null               # clean pictures or volumes in any folders, or a dataset.csv
output_dir: uqmed_run           # everything is written below it
ckpt_dir: null                  # a model folder to start from, or "shipped"
stages: [train, fit, calibrate, evaluate]

# What is restored. All but paired and crop_size are stored with the weights.
degradation: super_resolution   # or motion_blur, or inpainting; or pairs, for any other fault
paired: false                   # true: image is degraded already, and label is the clean one
factor: 4                       # of super-resolution
blur_length: 15.0               # the longest motion, in voxels
hole_width: 12.0                # the widest hole, in voxels
hole_share: 0.15                # of the image
crop_size: 0                    # clean images are cut to this many voxels around their centre; 0: whole

# Training
max_epochs: 30                  # bounds fit too
fit_epochs: 15
fit_views: 8                    # augmented passes whose frozen outputs fit keeps and reuses; null: none
steps_per_epoch: 50
max_training_cases: 400         # more are thinned out evenly, as each is read and kept
batch_size: 8
patch_size: 48                  # larger images are trained on in patches
learning_rate: 0.003
fit_learning_rate: 0.005
weight_decay: 0.01
identity_weight: 10000.0        # BayesCap's λ
final_identity_weight: null     # λ at the end of fit; null: constant
error_focus: 1.5                # weights each voxel by its σ to this power
val_interval: 3
patience: null                  # stop after this many epochs without a better validation; null: never
fit_split: train                # or val, where the network has overfitted its training patients
schedule: cosine                # of the learning rates; or steps, or constant

# The model. These are stored with the weights, so later stages need not repeat them.
spatial_dims: 2                 # 2: the slices along the file's third axis; 3: volumes, in windows of roi_size
roi_size: 64
in_channels: auto
width: 16                       # of the network at half resolution
method: bayescap
cap: small                      # or paper
use_features: true              # whether the cap also reads the network's last features
sample_seed: 0                  # of what a method draws when it predicts

# What calibrate promises. null keeps what the model was calibrated with, and at first takes the value named here.
alpha: null                     # the loss that the bounds allow; 0.1
form: null                      # mean; or high_probability (1 - delta), or patient_share (share)
delta: null                     # 0.1
share: null                     # 0.9
per_site: null                  # whether each site gets thresholds of its own; false
failure_threshold: null         # a PSNR below this is a failure; without one, no case is accepted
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
auto:
  in_channels: {_target_: uqmed.datasets.count_channels, cases: $@job.training_cases, degradation: "@degrader", simulate: "@simulate", limits: "@limits"}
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

train:
  preprocessing:
    _target_: Compose
    transforms:
      - {_target_: RandSpatialCropd, keys: [image, label], roi_size: "@patch_size"}
      - {_target_: SpatialPadd, keys: [image, label], spatial_size: "@patch_size"}
      - {_target_: RandAxisFlipd, keys: [image, label], prob: 0.67}
      - {_target_: Compose, transforms: ["@degrader"], _disabled_: $not @simulate}
  dataset:
    _target_: uqmed.datasets.TrainingSet
    data: {_target_: uqmed.workflow.spread, cases: $@job.training_cases, most: "@max_training_cases"}
    reader: "@reader"
    transform: "@train::preprocessing"
    spatial_dims: "@spatial_dims"
    cache_gb: "@cache_gb"
    cache_dir: $@job.output_dir
  dataloader:
    _target_: DataLoader
    dataset: "@train::dataset"
    batch_size: "@batch_size"
    sampler: {_target_: torch.utils.data.RandomSampler, data_source: "@train::dataset", num_samples: $@steps_per_epoch * @batch_size}
    num_workers: "@num_workers"
    pin_memory: $@device != "cpu"
  inferer: {_target_: uqmed.engines.TrainingPass, amp: "@amp", compile: "@compile"}
  loss: {_target_: torch.nn.L1Loss}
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
  preprocessing: {_target_: ResizeWithPadOrCropd, keys: [image, label], spatial_size: "@patch_size"}
  dataset:
    _target_: uqmed.datasets.TrainingSet
    data: $@job.cases("val")
    reader: "@reader"
    transform: "@validate::preprocessing"
    spatial_dims: "@spatial_dims"
    repeat: false
    cache_gb: $@cache_gb / 4
    cache_dir: $@job.output_dir
  dataloader: {_target_: DataLoader, dataset: "@validate::dataset", batch_size: "@batch_size"}
  key_metric:
    psnr: {_target_: uqmed.handlers.MeanScore, score: $@task.raw_quality}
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
    sampler: {_target_: torch.utils.data.RandomSampler, data_source: "@fit::dataloader::dataset", num_samples: $@steps_per_epoch * @batch_size}
    num_workers: "@num_workers"
    pin_memory: $@device != "cpu"
  loss: {_target_: uqmed.losses.BayesCapLoss, identity_weight: "@identity_weight", final_identity_weight: "@final_identity_weight", error_focus: "@error_focus"}
  optimizer: {_target_: torch.optim.AdamW, params: $@inferer.parameter_groups(), lr: "@fit::rate", weight_decay: "@fit::decay"}
  evaluator:
    _target_: SupervisedEvaluator
    device: "@device"
    val_data_loader: {_target_: uqmed.engines.FrozenCache, model: "@model", loader: "@validate::dataloader", cache_gb: $@cache_gb / 4}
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
    train_data_loader:
      {_target_: uqmed.engines.FrozenCache, model: "@model", loader: "@fit::dataloader", views: "@fit_views", cache_gb: "@cache_gb", seed: "@seed"}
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
    - {_target_: uqmed.handlers.RestoredMapWriter, model: "@model", output_dir: $@job.output_dir, name: Restoration, _disabled_: $not @save_images}
    - {_target_: uqmed.handlers.TableWriter, model: "@model", output_dir: $@job.output_dir}
    - {_target_: uqmed.handlers.ReportWriter, model: "@model", output_dir: $@job.output_dir, facts: $@job.facts | @reader.facts, notes: $@job.all_notes}
    - {_target_: uqmed.handlers.Progress, title: Evaluating}
  evaluator: {_target_: uqmed.engines.CaseEvaluator, model: "@model", dataset: "@evaluate::dataset", val_handlers: "@evaluate::handlers", scrub: $@job.pseudonyms.scrub}
