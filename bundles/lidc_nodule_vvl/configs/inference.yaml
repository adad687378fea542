# Lung nodule segmentation with variational visible layers: maps and a decision for new cases.

dataset_dir: null               # images or DICOM series in any folders, or a dataset.csv
stages: [infer]
initialize: [{_target_: uqmed.workflow.initialize}]
run: [{_target_: uqmed.workflow.run, job: "@job"}]

# The model folder's own values replace these, and the others in network_settings.
in_channels: 1
classes: 2
filters: null
network_settings: [in_channels, classes, filters, image_size]
method_settings: [smallest_slice]
whole_nodules: $not @filters

network_def: {_target_: uqmed.networks.nodule_network, in_channels: "@in_channels", out_channels: "@classes", filters: "@filters"}
network: $@network_def.to(@device)
task:
  {_target_: uqmed.tasks.OneObject, structures: $@job.structures, smallest_slice: "@smallest_slice", keep_central: true,
   failure_level: 0.5, counts_empty: true, by_shape: "@whole_nodules", in_stack: "@whole_nodules"}
window: {_target_: uqmed.inferers.Windows, spatial_dims: 2}
inferer: $@job.method(window=@window)
model: {_target_: uqmed.model.UncertaintyModel, network: "@network", task: "@task", inferer: "@inferer"}
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: uqmed.transforms.MatchChannelsd, keys: image, channels: "@in_channels"}
    - {_target_: Orientationd, keys: image, axcodes: PLS, labels: null}
    - {_target_: uqmed.transforms.ScaleSlicesd, keys: image}
    - {_target_: CenterSpatialCropd, keys: image, roi_size: "$@image_size + [-1]"}
    - {_target_: SpatialPadd, keys: image, spatial_size: "$@image_size + [-1]"}
    - {_target_: uqmed.transforms.WithNeighboursd, keys: image, _disabled_: $not @whole_nodules}
reader:
  _target_: uqmed.datasets.CaseReader
  preprocessing: "@preprocessing"
  labels: mask
  structures: $@job.structures
  largest_side: 256
  limits: $@job.limits

dataset: {_target_: uqmed.datasets.CaseSet, data: $@job.cases("test"), reader: "@reader", labelled: $"infer" not in @stages}
handlers:
  - {_target_: uqmed.handlers.MapWriter, model: "@model", output_dir: $@job.output_dir, name: Nodule, dicom: "@write_dicom",
     rtstruct: "@write_rtstruct", probability: "@write_probability", _disabled_: $not (@save_images or "infer" in @stages)}
  - {_target_: uqmed.handlers.TableWriter, model: "@model", output_dir: $@job.output_dir}
  - {_target_: uqmed.handlers.ReportWriter, model: "@model", output_dir: $@job.output_dir, facts: $@job.facts, notes: $@job.all_notes}
  - {_target_: uqmed.handlers.Progress, title: Predicting}
evaluator:
  {_target_: uqmed.engines.CaseEvaluator, model: "@model", dataset: "@dataset", val_handlers: "@handlers",
   scrub: $@job.scrub, settings: $@job.recipe("infer"), overwrite: "@overwrite"}
