# Uncertainty for stored predictions, with no network: the stages fit, calibrate and evaluate.
# Any setting is an option too, as in --max_epochs 20.

dataset_dir: null               # a dataset.csv with the column prediction
output_dir: uqmed_run           # everything is written below it
ckpt_dir: null                  # a model folder to start from
stages: [fit, calibrate, evaluate]

# Fitting
max_epochs: 20
steps_per_epoch: 200            # at most; a step takes one image or patch
fit_learning_rate: null         # null: the method's own
val_interval: 5
patience: null                  # stop after this many epochs without a better validation; null: never

# The model. These are stored with the weights, so later stages need not repeat them.
task: auto                      # segmentation or regression
predictions: auto               # what the files hold: labels, probabilities or an image
classes: auto                   # with the background
in_channels: auto               # modalities
spatial_dims: auto              # of the cap; 2 takes a volume's axial slices
roi_size: 96                    # of the windows in 3D

# What calibrate promises. null keeps what the model was calibrated with, and at first takes the value named here.
alpha: null                     # the loss that the bounds allow; 0.1
form: null                      # mean; or high_probability (1 - delta), or patient_share (share)
delta: null                     # 0.1
share: null                     # 0.9
per_site: null                  # whether each site gets thresholds of its own; false
failure_threshold: null         # a Dice or PSNR below this is a failure; Dice 0.7, and no PSNR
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
network_settings: [task, predictions, classes, in_channels, spatial_dims, roi_size]
network_def: {_target_: uqmed.networks.StoredOutput, in_channels: "@in_channels", predictions: "@predictions", classes: "@classes"}
network: "@network_def"
method_settings: []
window: {_target_: uqmed.inferers.Windows, spatial_dims: "@spatial_dims", roi_size: "@roi_size"}
tasks:
  segmentation: {_target_: uqmed.tasks.Segmentation}
  regression: {_target_: uqmed.tasks.Regression}
  auto: "@tasks::segmentation"  # until the data has been read
inferers:
  segmentation: {_target_: uqmed.inferers.ErrorCapInferer, window: "@window"}
  regression: {_target_: uqmed.inferers.BayesCapInferer, window: "@window"}
  auto: "@inferers::segmentation"
inferer: $@inferers[@task]
model: {_target_: uqmed.model.UncertaintyModel, network: "@network", task: "$@tasks[@task]", inferer: "@inferer", device: "@device"}
limits: $@job.limits
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: uqmed.transforms.MatchChannelsd, keys: image, channels: "@in_channels"}
    - {_target_: Orientationd, keys: image, axcodes: RAS, labels: null}
    - {_target_: NormalizeIntensityd, keys: image, channel_wise: true}
reader:
  _target_: uqmed.datasets.StoredReader
  preprocessing: "@preprocessing"
  predictions: "@predictions"
  classes: "@classes"
  limits: "@limits"

# There is no network to train, so MONAI's usual ids hold the stage fit.
fit: {trainer: "@train::trainer", dataloader: "@train::dataloader"}
train:
  preprocessing:
    _target_: Compose
    transforms:
      - {_target_: uqmed.transforms.Patchd, roi_size: $48 if @spatial_dims == 3 else 256, pad: false}
      - {_target_: RandFlipd, keys: [image, label], prob: 0.5, spatial_axis: 0}
  dataset:
    _target_: uqmed.datasets.TrainingSet
    data: $@job.training_cases
    reader: "@reader"
    transform: "@train::preprocessing"
    spatial_dims: "@spatial_dims"
    cache_gb: "@cache_gb"
    cache_dir: $@job.output_dir
  dataloader: {_target_: DataLoader, dataset: "@train::dataset", shuffle: "$len(@train::dataset) > 0", num_workers: "@num_workers", pin_memory: $@device != "cpu"}
  network: {_target_: uqmed.engines.Trainable, model: "@model"}
  inferer: {_target_: uqmed.engines.TrainingPass, amp: "@amp", compile: "@compile"}
  loss: $@inferer.default_loss(@model.task.likelihood)
  optimizer: {_target_: torch.optim.AdamW, params: $@inferer.parameter_groups(), lr: "$@fit_learning_rate or @inferer.learning_rate", weight_decay: 0}
  handlers:
    - {_target_: ValidationHandler, validator: "@validate::evaluator", interval: "@val_interval"}
    - {_target_: uqmed.handlers.KeepBest, validator: "@validate::evaluator", patience: "@patience"}
    - {_target_: uqmed.handlers.ClipGradients}
    - {_target_: uqmed.handlers.Progress, title: Fitting, validator: "@validate::evaluator"}
    - {_target_: uqmed.handlers.MLFlowHandler, tracker: $@job.tracker, prefix: fit}
    - {_target_: uqmed.handlers.Schedule}
    - {_target_: uqmed.handlers.Resume, path: $@job.checkpoint("fit"), validator: "@validate::evaluator", seed: "@seed"}
  trainer:
    _target_: SupervisedTrainer
    device: "@device"
    max_epochs: "@max_epochs"
    epoch_length: $min(len(@train::dataloader), @steps_per_epoch)
    train_data_loader: "@train::dataloader"
    network: "@train::network"
    inferer: "@train::inferer"
    loss_function: "@train::loss"
    optimizer: "@train::optimizer"
    train_handlers: "@train::handlers"
    non_blocking: true
    decollate: false

validate:
  preprocessing: {_target_: uqmed.transforms.Patchd, roi_size: "%train::preprocessing::transforms::0::roi_size", random: false, pad: false}
  dataset:
    _target_: uqmed.datasets.TrainingSet
    data: $@job.cases("val")
    reader: "@reader"
    transform: "@validate::preprocessing"
    spatial_dims: "@spatial_dims"
    repeat: false
    cache_gb: $@cache_gb / 4
    cache_dir: $@job.output_dir
  dataloader: {_target_: DataLoader, dataset: "@validate::dataset"}
  key_metric:
    loss: {_target_: uqmed.handlers.MeanScore, score: "@train::loss"}
  handlers:
    - {_target_: uqmed.handlers.MLFlowHandler, tracker: $@job.tracker, prefix: fit_val}
  evaluator:
    _target_: SupervisedEvaluator
    device: "@device"
    val_data_loader: "@validate::dataloader"
    network: "@train::network"
    key_val_metric: "@validate::key_metric"
    metric_cmp_fn: $operator.lt
    val_handlers: "@validate::handlers"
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
    - {_target_: uqmed.handlers.MapWriter, model: "@model", output_dir: $@job.output_dir, name: Prediction, _disabled_: $not @save_images}
    - {_target_: uqmed.handlers.TableWriter, model: "@model", output_dir: $@job.output_dir}
    - {_target_: uqmed.handlers.ReportWriter, model: "@model", output_dir: $@job.output_dir, facts: $@job.facts, notes: $@job.all_notes}
    - {_target_: uqmed.handlers.Progress, title: Evaluating}
  evaluator: {_target_: uqmed.engines.CaseEvaluator, model: "@model", dataset: "@evaluate::dataset", val_handlers: "@evaluate::handlers", scrub: $@job.pseudonyms.scrub}
