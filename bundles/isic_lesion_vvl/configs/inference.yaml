# Skin lesion segmentation with variational visible layers: maps and a decision for new cases.

dataset_dir: null               # images or DICOM series in any folders, or a dataset.csv
stages: [infer]
initialize: [{_target_: uqmed.workflow.initialize}]
run: [{_target_: uqmed.workflow.run, job: "@job"}]

# The model folder's own values replace these, and the others in network_settings.
in_channels: 3
classes: 2
filters: null
network_settings: [in_channels, classes, filters, image_size]
method_settings: [by_shape]

network_def: {_target_: uqmed.networks.picture_unet, in_channels: "@in_channels", out_channels: "@classes", filters: "@filters"}
network: $@network_def.to(@device)
task: {_target_: uqmed.tasks.OneObject, structures: $@job.structures, by_shape: "@by_shape"}
window: {_target_: uqmed.inferers.Windows, spatial_dims: 2}
inferer: $@job.method(window=@window)
model: {_target_: uqmed.model.UncertaintyModel, network: "@network", task: "@task", inferer: "@inferer"}
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: uqmed.transforms.MatchChannelsd, keys: image, channels: "@in_channels"}
    - {_target_: Orientationd, keys: image, axcodes: PLS, labels: null}
    - {_target_: Resized, keys: image, spatial_size: "$@image_size + [-1]", mode: area}
    - {_target_: NormalizeIntensityd, keys: image, channel_wise: true}
reader:
  _target_: uqmed.datasets.CaseReader
  preprocessing: "@preprocessing"
  labels: mask
  structures: $@job.structures
  limits: $@job.limits

dataset: {_target_: uqmed.datasets.CaseSet, data: $@job.cases("test"), reader: "@reader", labelled: $"infer" not in @stages}
handlers:
  - {_target_: uqmed.handlers.MapWriter, model: "@model", output_dir: $@job.output_dir, name: Lesion, dicom: "@write_dicom",
     rtstruct: "@write_rtstruct", probability: "@write_probability", _disabled_: $not (@save_images or "infer" in @stages)}
  - {_target_: uqmed.handlers.TableWriter, model: "@model", output_dir: $@job.output_dir}
  - {_target_: uqmed.handlers.ReportWriter, model: "@model", output_dir: $@job.output_dir, facts: $@job.facts, notes: $@job.all_notes}
  - {_target_: uqmed.handlers.Progress, title: Predicting}
evaluator:
  {_target_: uqmed.engines.CaseEvaluator, model: "@model", dataset: "@dataset", val_handlers: "@handlers",
   scrub: $@job.scrub, settings: $@job.recipe("infer"), overwrite: "@overwrite"}
