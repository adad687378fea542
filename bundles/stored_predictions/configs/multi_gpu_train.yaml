# An overlay for train.yaml that shares every stage among the processes of torchrun. batch_size is each process's.
distributed: true

train::dataloader::shuffle: false
train::dataloader::sampler: {_target_: torch.utils.data.DistributedSampler, dataset: "@train::dataset", seed: "@seed"}
validate::dataloader::sampler: {_target_: uqmed.processes.validation_share, dataset: "@validate::dataset"}
