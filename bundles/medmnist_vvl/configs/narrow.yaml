# A small network and a short training, as an overlay for uqmed compare on a CPU.
max_epochs: 6
width: 8
batch_size: 64
learning_rate: 0.005
methods: [vvl, last_layer, laplace, plain, ensemble, mean_field, sparse_vi]
compare: {methods: all, max_cases: 1000, shift_cases: 300}
