# Uncertainty for stored predictions, with no network: maps and a decision for new cases.

dataset_dir: null               # a dataset.csv with the column prediction, or any layout with --prediction_dir
stages: [infer]
initialize: [{_target_: uqmed.workflow.initialize}]
run: [{_target_: uqmed.workflow.run, job: "@job"}]

# The model folder gives these.
network_settings: [task, predictions, classes, in_channels, spatial_dims, roi_size]
network_def: {_target_: uqmed.networks.StoredOutput, in_channels: "@in_channels", predictions: "@predictions", classes: "@classes"}
network: "@network_def"
window: {_target_: uqmed.inferers.Windows, spatial_dims: "@spatial_dims", roi_size: "@roi_size"}
tasks:
  segmentation: {_target_: uqmed.tasks.Segmentation, structures: $@job.structures}
  regression: {_target_: uqmed.tasks.Regression}
  auto: "@tasks::segmentation"  # until the data has been read
inferers:
  as_stored: {_target_: uqmed.inferers.AsStoredInferer}
  error_cap: {_target_: uqmed.inferers.ErrorCapInferer, window: "@window"}
  bayescap: {_target_: uqmed.inferers.BayesCapInferer, window: "@window"}
  auto: "@inferers::as_stored"
inferer: $@inferers[@method]
model: {_target_: uqmed.model.UncertaintyModel, network: "@network", task: "$@tasks[@task]", inferer: "@inferer", device: "@device"}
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
  has_cap: $@inferer.runs_network
  in_channels: "@in_channels"
  structures: $@job.structures
  limits: $@job.limits

dataset: {_target_: uqmed.datasets.CaseSet, data: $@job.cases("test"), reader: "@reader", labelled: $"infer" not in @stages}
handlers:
  - {_target_: uqmed.handlers.MapWriter, model: "@model", output_dir: $@job.output_dir, name: Prediction, dicom: "@write_dicom",
     rtstruct: "@write_rtstruct", probability: "@write_probability", _disabled_: $not (@save_images or "infer" in @stages)}
  - {_target_: uqmed.handlers.TableWriter, model: "@model", output_dir: $@job.output_dir}
  - {_target_: uqmed.handlers.ReportWriter, model: "@model", output_dir: $@job.output_dir, facts: $@job.facts, notes: $@job.all_notes}
  - {_target_: uqmed.handlers.Progress, title: Predicting}
evaluator:
  {_target_: uqmed.engines.CaseEvaluator, model: "@model", dataset: "@dataset", val_handlers: "@handlers",
   scrub: $@job.scrub, settings: $@job.recipe("infer"), overwrite: "@overwrite", num_workers: "@num_workers"}
