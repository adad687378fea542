# Classification with variational visible layers: a set of classes and a decision for new cases.

dataset_dir: null               # images or DICOM series in any folders, a dataset.csv, or a MedMNIST file
stages: [infer]
initialize: [{_target_: uqmed.workflow.initialize}]
run: [{_target_: uqmed.workflow.run, job: "@job"}]

# The model folder's own values replace these, and the others in network_settings.
class_names: auto
in_channels: auto
spatial_dims: auto
width: 16
stem_kernel: 5
stem_stride: 2
stem_pooling: false
network_settings:
  [class_names, multi_label, in_channels, spatial_dims, image_side, eight_bit, width, stem_kernel, stem_stride, stem_pooling]
# Until the data has been read, auto stands for DermaMNIST's values.
names: {_target_: uqmed.workflow.class_names, setting: "@class_names"}
channels: $3 if @in_channels == "auto" else @in_channels
dims: $2 if @spatial_dims == "auto" else @spatial_dims
side: $28 if @image_side == "auto" else @image_side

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
network: $@network_def.to(@device)
activation: $"sigmoid" if @multi_label is True else None
task: {_target_: uqmed.tasks.Classification, class_names: "@names", activation: "@activation"}
inferer: $@job.method(activation=@activation)
model: {_target_: uqmed.model.UncertaintyModel, network: "@network", task: "@task", inferer: "@inferer"}
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: uqmed.transforms.MatchChannelsd, keys: image, channels: "@channels"}
    - {_target_: Orientationd, keys: image, axcodes: PLS, labels: null, _disabled_: $@dims == 2}
    - {_target_: Resized, keys: image, spatial_size: "$[@side, @side, @side if @dims == 3 else -1]", mode: area}
    - {_target_: ScaleIntensityRanged, keys: image, a_min: 0, a_max: 255, b_min: -2, b_max: 2, _disabled_: $not @eight_bit}
    - {_target_: NormalizeIntensityd, keys: image, channel_wise: true, _disabled_: $bool(@eight_bit)}
reader:
  _target_: uqmed.datasets.ClassReader
  preprocessing: "@preprocessing"
  class_names: "@names"
  multi_label: "@multi_label"
  spatial_dims: "@dims"
  limits: $@job.limits

dataset: {_target_: uqmed.datasets.CaseSet, data: $@job.cases("test"), reader: "@reader", labelled: $"infer" not in @stages}
handlers:
  - {_target_: uqmed.handlers.TableWriter, model: "@model", output_dir: $@job.output_dir}
  - {_target_: uqmed.handlers.ReportWriter, model: "@model", output_dir: $@job.output_dir, facts: $@job.facts, notes: $@job.all_notes}
  - {_target_: uqmed.handlers.Progress, title: Predicting}
evaluator:
  {_target_: uqmed.engines.CaseEvaluator, model: "@model", dataset: "@dataset", val_handlers: "@handlers",
   scrub: $@job.scrub, settings: $@job.recipe("infer"), overwrite: "@overwrite"}
