# The recipe of Abboud et al., as an overlay for train.yaml. It is meant for a GPU.
# The paper gives no first σ, so that is still chosen on val.
max_epochs: 100
fit_epochs: 100
batch_size: 10
learning_rate: 0.1
fit_learning_rate: 0.01
schedule: steps
use_mean: true
filters: [8, 16, 32, 64, 128]
image_size: [128, 128]
smallest_slice: 0

train::preprocessing::transforms:
  - {_target_: RandFlipd, keys: [image, label], prob: 0.5, spatial_axis: 0}
  - {_target_: RandFlipd, keys: [image, label], prob: 0.5, spatial_axis: 1}
train::loss: $@task.likelihood
train::optimizer: {_target_: torch.optim.SGD, params: $@network.parameters(), lr: "@learning_rate", weight_decay: 1.0e-4}
fit::optimizer: {_target_: torch.optim.SGD, params: $@inferer.parameter_groups(), lr: $@job.fitting.learning_rate, weight_decay: 1.0e-4}
compare: {methods: all, seeds: 5, severities: [1, 2, 3, 4, 5], shift_seeds: 5}
