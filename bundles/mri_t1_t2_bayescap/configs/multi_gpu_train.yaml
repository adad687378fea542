# An overlay for train.yaml that shares every stage among the processes of torchrun. batch_size is each process's.
initialize: [$@job.check(), $@job.join_processes()]

train::dataloader::shuffle: false
train::dataloader::sampler: {_target_: torch.utils.data.DistributedSampler, dataset: "@train::dataset", seed: "@seed"}
fit::dataloader::shuffle: false
fit::dataloader::sampler: {_target_: torch.utils.data.DistributedSampler, dataset: "@fit::dataloader::dataset", seed: "@seed"}
