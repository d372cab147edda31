# Not tuned; see README.md.
base: mini_librispeech
model: tdnnf
hidden_dim: 1536
bottleneck_dim: 256
num_hidden_layers: 16
minibatch_size: 32
