# A small network and a short training, as an overlay for uqmed compare on a CPU.
max_epochs: 30
width: 8
learning_rate: 0.004
compare: {methods: all, corruptions: none}
