# A small network and the paper's augmentation, as an overlay for uqmed compare on a CPU.
max_epochs: 10
filters: [8, 16, 32, 48]
image_size: [48, 64]
learning_rate: 0.01
batch_size: 32
by_shape: false
train::preprocessing::transforms:
  - {_target_: RandFlipd, keys: [image, label], prob: 0.5, spatial_axis: 0}
  - {_target_: RandFlipd, keys: [image, label], prob: 0.5, spatial_axis: 1}
methods: [vvl, last_layer, laplace, plain, ensemble, mean_field, sparse_vi]
compare: {methods: all, max_cases: 300, shift_cases: 100}
