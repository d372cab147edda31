# Not tuned; see README.md.
base: mini_librispeech
model: tdnnf
hidden_dim: 1536
bottleneck_dim: 256
num_hidden_layers: 16
minibatch_size: 32
# The small recipe saves on these for a CPU's sake.
frame_subsampling_factor: 3
phone_lm_order: 4
min_biphone_count: 100
# Four jobs share an epoch, so they can be no longer. Shorter ones would leave a card waiting for the merge.
samples_per_iter: 1400000
num_epochs: 20
