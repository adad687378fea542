# T1 to T2 translation with BayesCap: maps and a decision for new cases.

dataset_dir: null               # images or DICOM series in any folders, or a dataset.csv
contrast: [T1w]                 # of a BIDS folder
label_contrast: T2w
stages: [infer]
initialize: [{_target_: uqmed.workflow.initialize}]
run: [{_target_: uqmed.workflow.run, job: "@job"}]

# The model folder's own values replace these, and the others in network_settings.
spatial_dims: 2
in_channels: 1
width: 16
levels: auto
network_settings: [spatial_dims, roi_size, in_channels, width, levels, pixdim]
halvings: $2 if @levels in ("auto", None) else @levels - 1

network_def:
  _target_: uqmed.networks.translation_network
  spatial_dims: "@spatial_dims"
  in_channels: "@in_channels"
  width: "@width"
  levels: $3 if @levels == "auto" else @levels
network: $@network_def.to(@device)
task: {_target_: uqmed.tasks.Regression, data_range: 1.0, failure_level: 28.0}
window: {_target_: uqmed.inferers.Windows, spatial_dims: "@spatial_dims", roi_size: "@roi_size"}
inferer: $@job.method(window=@window)
model: {_target_: uqmed.model.UncertaintyModel, network: "@network", task: "@task", inferer: "@inferer"}
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: uqmed.transforms.MatchChannelsd, keys: image, channels: "@in_channels"}
    - {_target_: Orientationd, keys: image, axcodes: RAS, labels: null}
    - {_target_: uqmed.transforms.Respaced, keys: image, pixdim: "@pixdim"}
    - {_target_: uqmed.transforms.ScaleTissued, keys: image, median: 0.5, _disabled_: $not @levels}
    - {_target_: ScaleIntensityRangePercentilesd, keys: image, lower: 0, upper: 99.5, b_min: 0, b_max: 1, channel_wise: true,
       _disabled_: $bool(@levels)}
    - {_target_: DivisiblePadd, keys: image, k: "$[2 ** @halvings] * @spatial_dims + [1] * (3 - @spatial_dims)"}
label_scalings:                 # a model without levels takes both contrasts in shares of their range
  tissue: {_target_: uqmed.transforms.ScaleTissue, median: 0.25}
  range: {_target_: ScaleIntensity}
reader:
  _target_: uqmed.datasets.CaseReader
  preprocessing: "@preprocessing"
  labels: image
  label_preprocessing: $@label_scalings["tissue" if @levels else "range"]
  limits: $@job.limits

dataset: {_target_: uqmed.datasets.CaseSet, data: $@job.cases("test"), reader: "@reader", labelled: $"infer" not in @stages}
handlers:
  - {_target_: uqmed.handlers.MapWriter, model: "@model", output_dir: $@job.output_dir, name: T2, dicom: "@write_dicom",
     _disabled_: $not (@save_images or "infer" in @stages)}
  - {_target_: uqmed.handlers.TableWriter, model: "@model", output_dir: $@job.output_dir}
  - {_target_: uqmed.handlers.ReportWriter, model: "@model", output_dir: $@job.output_dir, facts: $@job.facts, notes: $@job.all_notes}
  - {_target_: uqmed.handlers.Progress, title: Predicting}
evaluator:
  {_target_: uqmed.engines.CaseEvaluator, model: "@model", dataset: "@dataset", val_handlers: "@handlers",
   scrub: $@job.scrub, settings: $@job.recipe("infer"), overwrite: "@overwrite"}
