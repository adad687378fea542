# The cap and the settings of Upadhyay et al., as an overlay for train.yaml. It is meant for a GPU.
# The learning rate, the last value of λ and the length of training are ours, and patches stand for its resized images.
cap: paper
use_features: false
identity_weight: 10.0
final_identity_weight: 0.1
error_focus: 0.0
batch_size: 2
patch_size: 256
width: 64
max_epochs: 100
fit_epochs: 50
steps_per_epoch: 1000
max_training_cases: 1000000
learning_rate: 5.0e-4
fit_learning_rate: 1.0e-4
fit::optimizer: {_target_: torch.optim.Adam, params: $@inferer.parameter_groups(), lr: $@job.fitting.learning_rate}
compare: {methods: all, seeds: 5}
