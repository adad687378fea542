# Uncertainty for stored predictions, with no network: the stages fit, calibrate and evaluate.
# Any setting is an option too, as in --max_epochs 20. The manual lists those that all bundles take.
# The preprocessing, the task and the evaluator stand once, in inference.yaml.

dataset_dir: null               # a dataset.csv with the column prediction, or any layout with --prediction_dir
stages: [fit, calibrate, evaluate]

# Fitting a cap
max_epochs: 20
steps_per_epoch: 200            # at most; a step takes one image or patch
fit_learning_rate: null         # null: the method's own
val_interval: 5

# The model. These are stored with the weights, so later stages need not repeat them.
task: auto                      # segmentation or regression
method: auto                    # as_stored, which trains nothing, or error_cap; for regression, bayescap
predictions: auto               # what the files hold: labels, probabilities or an image
classes: auto                   # with the background
in_channels: auto               # modalities; 0 for masks alone
spatial_dims: auto              # of the cap; 2 takes a volume's axial slices
roi_size: 96                    # of the windows in 3D

initialize: [{_target_: uqmed.workflow.initialize}]
run: [{_target_: uqmed.workflow.run, job: "@job"}]
calibrate: "%run"
evaluate: "%run"

# There is no network to train, so MONAI's usual ids hold the stage fit.
fit: {trainer: "@train::trainer", dataloader: "@train::dataloader"}
train:
  preprocessing:
    _target_: Compose
    transforms:
      - {_target_: uqmed.transforms.Patchd, roi_size: $48 if @spatial_dims == 3 else 256, pad: false}
      - {_target_: RandFlipd, keys: [image, label], prob: 0.5, spatial_axis: 0}
  dataset:
    {_target_: uqmed.datasets.TrainingSet, data: $@job.training_cases, reader: "@reader", transform: "@train::preprocessing",
     spatial_dims: "@spatial_dims", cache_gb: "@cache_gb", cache_dir: $@job.output_dir}
  dataloader:
    {_target_: DataLoader, dataset: "@train::dataset", shuffle: $len(@train::dataset) > 0, num_workers: "@num_workers", pin_memory: $@device != "cpu"}
  inferer: "@inferer"
  loss: $@inferer.default_loss(@model.task.likelihood)
  optimizer: {_target_: torch.optim.AdamW, params: $@inferer.parameter_groups(), lr: $@job.fitting.learning_rate, weight_decay: 0}
  trainer:
    {_target_: uqmed.engines.MethodTrainer, model: "@model", train_data_loader: "@train::dataloader", val_data_loader: "@validate::dataloader",
     max_epochs: "@max_epochs", epoch_length: "$min(len(@train::dataloader), @steps_per_epoch)", optimizer: "@train::optimizer",
     loss_function: "@train::loss", settings: $@job.settings, tracker: $@job.tracker, checkpoint: $@job.checkpoint("fit")}

validate:
  preprocessing: {_target_: uqmed.transforms.Patchd, roi_size: "%train::preprocessing::transforms::0::roi_size", random: false, pad: false}
  dataset:
    {_target_: uqmed.datasets.TrainingSet, data: $@job.cases("val"), reader: "@reader", transform: "@validate::preprocessing",
     spatial_dims: "@spatial_dims", repeat: false, cache_gb: $@cache_gb / 4, cache_dir: $@job.output_dir}
  dataloader: {_target_: DataLoader, dataset: "@validate::dataset"}
