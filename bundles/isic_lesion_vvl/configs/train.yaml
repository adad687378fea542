# Skin lesion segmentation with variational visible layers: the stages train, fit, calibrate and evaluate.
# Any setting is an option too, as in --max_epochs 20. The manual lists those that all bundles take.
# The preprocessing, the task and the evaluator stand once, in inference.yaml.

dataset_dir: null               # ISIC 2017 or 2018 as downloaded, or a dataset.csv
stages: [train, fit, calibrate, evaluate]

# Training
max_epochs: 50                  # bounds fit too
fit_epochs: 1
batch_size: 16
learning_rate: 0.005
fit_learning_rate: 0.001
val_interval: 2

# The model. These are stored with the weights, so later stages need not repeat them.
in_channels: 3
classes: 2                      # with the background
filters: [16, 32, 48, 64, 96, 96]  # of the U-Net's levels; the shipped network has null
image_size: [96, 128]           # the rows and columns that pictures are resized to
method: vvl                     # or last_layer, which takes one pass of the network
layers: both                    # first, last, both, or a list of names
scheme: frozen                  # the backbone after training: frozen or trainable; or joint, from new weights
use_mean: false                 # the masks of the mean probabilities, in place of the network's own
by_shape: true                  # whether the expected Dice may also go by the mask's form
methods: [vvl, last_layer, plain, ensemble, mean_field, sparse_vi]

initialize: [{_target_: uqmed.workflow.initialize}]
run: [{_target_: uqmed.workflow.run, job: "@job"}]
calibrate: "%run"
evaluate: "%run"

network_def: {_target_: uqmed.networks.picture_unet, in_channels: "@in_channels", out_channels: "@classes", filters: "@filters"}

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
    {_target_: uqmed.datasets.TrainingSet, data: $@job.training_cases, reader: "@reader", transform: "@train::preprocessing",
     spatial_dims: 2, cache_gb: "@cache_gb", cache_dir: $@job.output_dir}
  dataloader:
    {_target_: DataLoader, dataset: "@train::dataset", batch_size: "@batch_size",
     shuffle: $len(@train::dataset) > 0, num_workers: "@num_workers", pin_memory: $@device != "cpu"}
  inferer: {_target_: uqmed.engines.TrainingPass, amp: "@amp", compile: "@compile"}
  loss: {_target_: DiceCELoss, softmax: true, to_onehot_y: true, include_background: false}
  annotated_loss: {_target_: uqmed.losses.AnnotatedLoss, loss: "@train::loss"}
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
     network: "@network", inferer: "@train::inferer", loss_function: "@train::annotated_loss", optimizer: "@train::optimizer",
     train_handlers: "@train::handlers", non_blocking: true, decollate: false}

validate:
  dataset:
    {_target_: uqmed.datasets.TrainingSet, data: $@job.cases("val"), reader: "@reader",
     spatial_dims: 2, repeat: false, cache_gb: $@cache_gb / 4, cache_dir: $@job.output_dir}
  dataloader: {_target_: DataLoader, dataset: "@validate::dataset", batch_size: "@batch_size"}
  key_metric:
    dice: {_target_: uqmed.handlers.MeanScore, score: $@task.raw_quality}
  handlers:
    - {_target_: uqmed.handlers.MLFlowHandler, tracker: $@job.tracker, prefix: val}
  evaluator:
    {_target_: SupervisedEvaluator, device: "@device", val_data_loader: "@validate::dataloader", network: "@network",
     key_val_metric: "@validate::key_metric", val_handlers: "@validate::handlers", decollate: false}

fit:
  dataset: $@train::dataset if @fit_split == "train" else @validate::dataset
  dataloader:
    {_target_: DataLoader, dataset: "@fit::dataset", batch_size: "@batch_size",
     shuffle: $len(@train::dataset) > 0, num_workers: "@num_workers", pin_memory: $@device != "cpu"}
  loss: $@inferer.default_loss(@train::annotated_loss if @inferer.trains_backbone else @task.likelihood)
  optimizer:
    {_target_: torch.optim.AdamW, params: $@inferer.parameter_groups(), lr: $@job.fitting.learning_rate, weight_decay: $@job.fitting.weight_decay}
  trainer:
    {_target_: uqmed.engines.MethodTrainer, model: "@model", train_data_loader: "@fit::dataloader", val_data_loader: "@validate::dataloader",
     max_epochs: $@job.fitting.epochs, optimizer: "@fit::optimizer", loss_function: "@fit::loss", settings: $@job.settings,
     tracker: $@job.tracker, checkpoint: $@job.checkpoint("fit")}
