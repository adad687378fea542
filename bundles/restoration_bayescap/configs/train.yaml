# Restoration with BayesCap: the stages train, fit, calibrate and evaluate.
# Any setting is an option too, as in --max_epochs 20. The manual lists those that all bundles take.
# The preprocessing, the task and the evaluator stand once, in inference.yaml.

dataset_dir: null               # clean pictures or volumes in any folders, or a dataset.csv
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
max_epochs: 60                  # bounds fit too
fit_epochs: 60
fit_views: null                 # augmented passes whose frozen outputs fit keeps and reuses; null: none
steps_per_epoch: 50
max_training_cases: 2000        # more are thinned out evenly, as each is read and kept
batch_size: 8
patch_size: 48                  # larger images are trained on in patches
learning_rate: 0.003
fit_learning_rate: 0.005
error_focus: 2.0
val_interval: 10

# The model. These are stored with the weights, so later stages need not repeat them.
spatial_dims: 2                 # 2: the slices along the file's third axis; 3: volumes, in windows of roi_size
roi_size: 64
in_channels: auto
width: 16                       # of the network at half resolution
method: bayescap
methods: [bayescap, tta_noise, tta_affine, tta_corruption, tta_all, dropout, dropout_tta, scratch_gaussian, scratch_generalized]

initialize: [{_target_: uqmed.workflow.initialize}]
run: [{_target_: uqmed.workflow.run, job: "@job"}]
calibrate: "%run"
evaluate: "%run"

channels: $1 if @in_channels == "auto" else @in_channels
network_def:
  _target_: uqmed.networks.RestorationNet
  spatial_dims: "@spatial_dims"
  channels: "@channels"
  width: "@width"
  masked: $@degradation == "inpainting"

train:
  preprocessing:
    _target_: Compose
    transforms:
      - {_target_: RandSpatialCropd, keys: [image, label], roi_size: "@patch_size"}
      - {_target_: SpatialPadd, keys: [image, label], spatial_size: "@patch_size"}
      - {_target_: RandAxisFlipd, keys: [image, label], prob: 0.67}
      - {_target_: Compose, transforms: ["@degrader"], _disabled_: $not @simulate}
  cases: {_target_: uqmed.workflow.spread, cases: $@job.training_cases, most: "@max_training_cases"}
  dataset:
    {_target_: uqmed.datasets.TrainingSet, data: "@train::cases", reader: "@reader", transform: "@train::preprocessing",
     spatial_dims: "@spatial_dims", cache_gb: "@cache_gb", cache_dir: $@job.output_dir}
  dataloader:
    {_target_: DataLoader, dataset: "@train::dataset", batch_size: "@batch_size",
     sampler: {_target_: torch.utils.data.RandomSampler, data_source: "@train::dataset", num_samples: $@steps_per_epoch * @batch_size},
     num_workers: "@num_workers", pin_memory: $@device != "cpu"}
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
    {_target_: SupervisedTrainer, device: "@device", max_epochs: "@max_epochs", train_data_loader: "@train::dataloader",
     network: "@network", inferer: "@train::inferer", loss_function: "@train::loss", optimizer: "@train::optimizer",
     train_handlers: "@train::handlers", non_blocking: true, decollate: false}

validate:
  preprocessing: {_target_: ResizeWithPadOrCropd, keys: [image, label], spatial_size: "@patch_size"}
  dataset:
    {_target_: uqmed.datasets.TrainingSet, data: $@job.cases("val"), reader: "@reader", transform: "@validate::preprocessing",
     spatial_dims: "@spatial_dims", repeat: false, cache_gb: $@cache_gb / 4, cache_dir: $@job.output_dir}
  dataloader: {_target_: DataLoader, dataset: "@validate::dataset", batch_size: "@batch_size"}
  key_metric:
    psnr: {_target_: uqmed.handlers.MeanScore, score: $@task.raw_quality}
  handlers:
    - {_target_: uqmed.handlers.MLFlowHandler, tracker: $@job.tracker, prefix: val}
  evaluator:
    {_target_: SupervisedEvaluator, device: "@device", val_data_loader: "@validate::dataloader", network: "@network",
     key_val_metric: "@validate::key_metric", val_handlers: "@validate::handlers", decollate: false}

fit:
  dataset: $@train::dataset if @fit_split == "train" else @validate::dataset
  dataloader:
    {_target_: DataLoader, dataset: "@fit::dataset", batch_size: "@batch_size",
     sampler: {_target_: torch.utils.data.RandomSampler, data_source: "@fit::dataset", num_samples: $@steps_per_epoch * @batch_size},
     num_workers: "@num_workers", pin_memory: $@device != "cpu"}
  loss: {_target_: uqmed.losses.BayesCapLoss, identity_weight: "@identity_weight", final_identity_weight: "@final_identity_weight", error_focus: "@error_focus"}
  optimizer:
    {_target_: torch.optim.AdamW, params: $@inferer.parameter_groups(), lr: $@job.fitting.learning_rate, weight_decay: $@job.fitting.weight_decay}
  trainer:
    {_target_: uqmed.engines.MethodTrainer, model: "@model", train_data_loader: "@fit::dataloader", val_data_loader: "@validate::dataloader",
     max_epochs: $@job.fitting.epochs, optimizer: "@fit::optimizer", loss_function: "@fit::loss", settings: $@job.settings,
     tracker: $@job.tracker, checkpoint: $@job.checkpoint("fit")}
