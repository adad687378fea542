# Restoration with BayesCap: maps and a decision for new cases.

dataset_dir: null               # degraded images or DICOM series in any folders, or a dataset.csv
stages: [infer]
initialize: [{_target_: uqmed.workflow.initialize}]
run: [{_target_: uqmed.workflow.run, job: "@job"}]

# The model folder's own values replace these, and the others in network_settings.
degradation: super_resolution
spatial_dims: 2
in_channels: auto
width: 16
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
  in_channels: {_target_: uqmed.datasets.count_channels, cases: $@job.training_cases, degradation: "@degrader", simulate: "@simulate", limits: $@job.limits}

network_def:
  _target_: uqmed.networks.RestorationNet
  spatial_dims: "@spatial_dims"
  channels: "@channels"
  width: "@width"
  masked: $@degradation == "inpainting"
network: $@network_def.to(@device)
task: {_target_: uqmed.tasks.Restoration}
window: {_target_: uqmed.inferers.Windows, spatial_dims: "@spatial_dims", roi_size: "@roi_size"}
inferer: $@job.method(window=@window)
model: {_target_: uqmed.model.UncertaintyModel, network: "@network", task: "@task", inferer: "@inferer"}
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
  limits: $@job.limits

dataset: {_target_: uqmed.datasets.CaseSet, data: $@job.cases("test"), reader: "@reader", labelled: $"infer" not in @stages}
handlers:
  - {_target_: uqmed.handlers.MapWriter, model: "@model", output_dir: $@job.output_dir, name: Restoration, dicom: "@write_dicom",
     _disabled_: $not (@save_images or "infer" in @stages)}
  - {_target_: uqmed.handlers.TableWriter, model: "@model", output_dir: $@job.output_dir}
  - {_target_: uqmed.handlers.ReportWriter, model: "@model", output_dir: $@job.output_dir, facts: $@job.facts | @reader.facts, notes: $@job.all_notes}
  - {_target_: uqmed.handlers.Progress, title: Predicting}
evaluator:
  {_target_: uqmed.engines.CaseEvaluator, model: "@model", dataset: "@dataset", val_handlers: "@handlers",
   scrub: $@job.scrub, settings: $@job.recipe("infer"), overwrite: "@overwrite"}
