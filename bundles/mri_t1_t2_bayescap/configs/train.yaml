# T1 to T2 translation with BayesCap: the stages train, fit, calibrate and evaluate.
# Any setting is an option too, as in --max_epochs 20. The manual lists those that all bundles take.
# The preprocessing, the task and the evaluator stand once, in inference.yaml.

dataset_dir: null               # a dataset.csv, or IXI as downloaded
stages: [train, fit, calibrate, evaluate]

# Training
max_epochs: 80                  # bounds fit too
fit_epochs: 50
fit_views: 8                    # augmented passes whose frozen outputs fit keeps and reuses; null: none
steps_per_epoch: 200            # at most
batch_size: 8
patch_size: $16 * 2 ** @halvings if @spatial_dims == 2 else 64   # larger images are trained on in patches
learning_rate: 0.002
fit_learning_rate: 0.005
val_interval: 2

# The model. These are stored with the weights, so later stages need not repeat them.
spatial_dims: 2                 # 2: axial slices; 3: volumes, in windows of roi_size
roi_size: 64
in_channels: 1                  # modalities
width: 16                       # of the U-Net's first level
levels: auto                    # of the U-Net; auto: 3 for small images, 4 for about 256 voxels a side, 5 for 512
pixdim: auto                    # mm that scans are resampled to; auto: the training scans' median; null: none
method: bayescap
methods: [bayescap, tta_noise, tta_affine, tta_corruption, tta_all, dropout, dropout_tta, scratch_gaussian, scratch_generalized]

initialize: [{_target_: uqmed.workflow.initialize}]
run: [{_target_: uqmed.workflow.run, job: "@job"}]
calibrate: "%run"
evaluate: "%run"

is_large: $@halvings > 2        # errors are about twice as large at 1 mm as at 4 mm, and the loss follows that

network_def:
  _target_: uqmed.networks.translation_network
  spatial_dims: "@spatial_dims"
  in_channels: "@in_channels"
  width: "@width"
  levels: $3 if @levels == "auto" else @levels

train:
  preprocessing:
    _target_: Compose
    transforms:
      - _target_: RandWeightedCropd   # around the head
        keys: [image, label]
        w_key: image
        spatial_size: $monai.utils.ensure_tuple_rep(@patch_size, @spatial_dims)
      - {_target_: SpatialPadd, keys: [image, label], spatial_size: "@patch_size"}
      - {_target_: RandFlipd, keys: [image, label], prob: 0.5, spatial_axis: 0}
      - _target_: RandAffined
        keys: [image, label]
        prob: 0.3
        rotate_range: [0.15]
        scale_range: [0.1, 0.1]
        translate_range: [3, 3]
        padding_mode: zeros
      - {_target_: RandAdjustContrastd, keys: image, prob: 0.5, gamma: "$[0.9, 1.1] if @is_large else [0.95, 1.05]"}
  dataset:
    {_target_: uqmed.datasets.TrainingSet, data: $@job.training_cases, reader: "@reader", transform: "@train::preprocessing",
     spatial_dims: "@spatial_dims", cache_gb: "@cache_gb", cache_dir: $@job.output_dir}
  dataloader:
    {_target_: DataLoader, dataset: "@train::dataset", batch_size: "@batch_size",
     sampler: {_target_: torch.utils.data.RandomSampler, data_source: "@train::dataset",
               num_samples: "$min(len(@train::dataset) or 1, @steps_per_epoch * @batch_size)"},
     num_workers: "@num_workers", pin_memory: $@device != "cpu"}
  inferer: {_target_: uqmed.engines.TrainingPass, amp: "@amp", compile: "@compile"}
  loss: {_target_: torch.nn.SmoothL1Loss, beta: $0.3 if @is_large else 0.05}   # errors below beta are squared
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
     sampler: {_target_: torch.utils.data.RandomSampler, data_source: "@fit::dataset",
               num_samples: "$min(len(@fit::dataset) or 1, @steps_per_epoch * @batch_size)"},
     num_workers: "@num_workers", pin_memory: $@device != "cpu"}
  loss: {_target_: uqmed.losses.BayesCapLoss, identity_weight: "@identity_weight", final_identity_weight: "@final_identity_weight", error_focus: "@error_focus"}
  optimizer:
    {_target_: torch.optim.AdamW, params: $@inferer.parameter_groups(), lr: $@job.fitting.learning_rate, weight_decay: $@job.fitting.weight_decay}
  trainer:
    {_target_: uqmed.engines.MethodTrainer, model: "@model", train_data_loader: "@fit::dataloader", val_data_loader: "@validate::dataloader",
     max_epochs: $@job.fitting.epochs, optimizer: "@fit::optimizer", loss_function: "@fit::loss", settings: $@job.settings,
     tracker: $@job.tracker, checkpoint: $@job.checkpoint("fit")}
