# Classification with variational visible layers: the stages train, fit, calibrate and evaluate.
# Any setting is an option too, as in --max_epochs 20. The manual lists those that all bundles take.
# The preprocessing, the task and the evaluator stand once, in inference.yaml.

dataset_dir: null               # a MedMNIST .npz file, a folder of pictures for each class, or a dataset.csv
stages: [train, fit, calibrate, evaluate]

# Training
max_epochs: 22                  # bounds fit too
fit_epochs: 1
batch_size: 32
learning_rate: 0.003
fit_learning_rate: 0.001
weight_decay: 0.1
val_interval: 2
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
stem_pooling: false             # whether max pooling follows it
method: vvl                     # or last_layer, which takes one pass of the network
layers: both                    # first, last, both, or a list of names
scheme: frozen                  # the backbone after training: frozen or trainable; or joint, from new weights
use_mean: false                 # the classes of the mean probabilities, in place of the network's own
methods: [vvl, last_layer, plain, ensemble, mean_field, sparse_vi]

initialize: [{_target_: uqmed.workflow.initialize}]
run: [{_target_: uqmed.workflow.run, job: "@job"}]
calibrate: "%run"
evaluate: "%run"

# Until the data has been read, auto stands for DermaMNIST's values.
names: {_target_: uqmed.workflow.class_names, setting: "@class_names"}
channels: $3 if @in_channels == "auto" else @in_channels
dims: $2 if @spatial_dims == "auto" else @spatial_dims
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

train:
  preprocessing:
    _target_: Compose
    transforms:
      - {_target_: RandFlipd, keys: image, prob: "@flips_and_turns", spatial_axis: 1}
      - {_target_: RandRotate90d, keys: image, prob: "@flips_and_turns", max_k: 1}
      - {_target_: RandFlipd, keys: image, prob: "@flips_and_turns", spatial_axis: 0}
  dataset:
    {_target_: uqmed.datasets.TrainingSet, data: $@job.training_cases, reader: "@reader", transform: "@train::preprocessing",
     spatial_dims: "@dims", cache_gb: "@cache_gb", cache_dir: $@job.output_dir}
  dataloader:
    {_target_: DataLoader, dataset: "@train::dataset", batch_size: "@batch_size",
     shuffle: $len(@train::dataset) > 0, num_workers: "@num_workers", pin_memory: $@device != "cpu"}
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
    {_target_: SupervisedTrainer, device: "@device", max_epochs: "@max_epochs", train_data_loader: "@train::dataloader",
     network: "@network", inferer: "@train::inferer", loss_function: "@train::loss", optimizer: "@train::optimizer",
     train_handlers: "@train::handlers", non_blocking: true, decollate: false}

validate:
  dataset:
    {_target_: uqmed.datasets.TrainingSet, data: $@job.cases("val"), reader: "@reader",
     spatial_dims: "@dims", repeat: false, cache_gb: $@cache_gb / 4, cache_dir: $@job.output_dir}
  dataloader: {_target_: DataLoader, dataset: "@validate::dataset", batch_size: "@batch_size"}
  key_metric:
    soft_accuracy: {_target_: uqmed.handlers.MeanScore, score: $@task.soft_accuracy}
    accuracy: {_target_: uqmed.handlers.MeanScore, score: $@task.raw_quality}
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
  loss: $@inferer.default_loss(@train::loss if @inferer.trains_backbone else @task.likelihood)
  optimizer:
    {_target_: torch.optim.AdamW, params: $@inferer.parameter_groups(), lr: $@job.fitting.learning_rate, weight_decay: $@job.fitting.weight_decay}
  trainer:
    {_target_: uqmed.engines.MethodTrainer, model: "@model", train_data_loader: "@fit::dataloader", val_data_loader: "@validate::dataloader",
     max_epochs: $@job.fitting.epochs, optimizer: "@fit::optimizer", loss_function: "@fit::loss", settings: $@job.settings,
     tracker: $@job.tracker, checkpoint: $@job.checkpoint("fit")}
