# An overlay for train.yaml that shares every stage among the processes of torchrun. batch_size is each process's.
# Each process draws its own patches, so only validation needs a sampler.
distributed: true
validate::dataloader::sampler: {_target_: uqmed.processes.validation_share, dataset: "@validate::dataset"}
