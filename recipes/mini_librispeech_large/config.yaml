# Not tuned; see README.md.
base: mini_librispeech
hidden_dim: 640
num_hidden_layers: 10
conv_channels: 64
minibatch_size: 16
initial_effective_lrate: 0.002
final_effective_lrate: 0.00004
num_epochs: 60
num_jobs_initial: 1
num_jobs_final: 1
# Shorter jobs would leave the card waiting for the checkpoints.
samples_per_iter: 1400000
# The small recipe saves on these for a CPU's sake.
phone_lm_order: 4
min_biphone_count: 100
# Ten times the weights overfit sooner.
weight_decay: 0.3
perturbation: 1.5
time_mask: 0.15
frequency_mask: 0.25
dropout: 0.3
