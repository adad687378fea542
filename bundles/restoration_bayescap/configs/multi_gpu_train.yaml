# An overlay for train.yaml that shares every stage among the processes of torchrun. batch_size is each process's.
# Each process draws its own patches, so the samplers stay as they are.
distributed: true
