# T1 to T2 translation with BayesCap: the stages train, fit, calibrate and evaluate.
# Any setting is an option too, as in --max_epochs 20.

dataset_dir: null               # a dataset.csv, or IXI as downloaded
output_dir: uqmed_run           # everything is written below it
ckpt_dir: null                  # a model folder to start from, or "shipped"
stages: [train, fit, calibrate, evaluate]

# Training
max_epochs: 80                  # bounds fit too
fit_epochs: 50
fit_views: 8                    # augmented passes whose frozen outputs fit keeps and reuses; null: none
batch_size: 8
patch_size: 64                  # larger images are trained on in patches
learning_rate: 0.005
fit_learning_rate: 0.005
weight_decay: 0.01
identity_weight: 10000.0        # BayesCap's λ
final_identity_weight: null     # λ at the end of fit; null: constant
error_focus: 1.5                # weights each voxel by its σ to this power
val_interval: 2
patience: null                  # stop after this many epochs without a better validation; null: never
fit_split: train                # or val, where the network has overfitted its training patients
schedule: cosine                # of the learning rates; or steps, or constant

# The model. These are stored with the weights, so later stages need not repeat them.
spatial_dims: 2                 # 2: axial slices; 3: volumes, in windows of roi_size
roi_size: 64
in_channels: 1                  # modalities
width: 16                       # of the U-Net's first level, a multiple of 2
pixdim: auto                    # mm that scans are resampled to; auto: the training scans' median; null: none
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
failure_threshold: null         # a PSNR below this is a failure; 28 dB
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

train:
  preprocessing:
    _target_: Compose
    transforms:
      - {_target_: RandSpatialCropd, keys: [image, label], roi_size: "@patch_size"}
      - {_target_: SpatialPadd, keys: [image, label], spatial_size: "@patch_size"}
      - {_target_: RandFlipd, keys: [image, label], prob: 0.5, spatial_axis: 0}
      - _target_: RandAffined
        keys: [image, label]
        prob: 0.5
        rotate_range: [0.15]
        scale_range: [0.1, 0.1]
        translate_range: [3, 3]
        padding_mode: zeros
      - {_target_: RandAdjustContrastd, keys: image, prob: 0.5, gamma: [0.9, 1.1]}
  dataset:
    _target_: uqmed.datasets.TrainingSet
    data: $@job.training_cases
    reader: "@reader"
    transform: "@train::preprocessing"
    spatial_dims: "@spatial_dims"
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
    shuffle: $len(@train::dataset) > 0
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
    - {_target_: uqmed.handlers.MapWriter, model: "@model", output_dir: $@job.output_dir, name: T2, _disabled_: $not @save_images}
    - {_target_: uqmed.handlers.TableWriter, model: "@model", output_dir: $@job.output_dir}
    - {_target_: uqmed.handlers.ReportWriter, model: "@model", output_dir: $@job.output_dir, facts: $@job.facts, notes: $@job.all_notes}
    - {_target_: uqmed.handlers.Progress, title: Evaluating}
  evaluator: {_target_: uqmed.engines.CaseEvaluator, model: "@model", dataset: "@evaluate::dataset", val_handlers: "@evaluate::handlers", scrub: $@job.pseudonyms.scrub}
