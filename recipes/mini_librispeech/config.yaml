# README.md says how these were chosen.
objective: lfmmi
model: gcnn
stress_marks: remove
hidden_dim: 224
num_hidden_layers: 8
frame_subsampling_factor: 4
phone_lm_order: 3
min_biphone_count: 200
num_epochs: 16
num_jobs_initial: 2
num_jobs_final: 2
minibatch_size: 8
samples_per_iter: 200000
initial_effective_lrate: 0.003
final_effective_lrate: 0.00006
# A long training on 28 voices needs more noise than the defaults have.
weight_decay: 0.2
perturbation: 1.3
frequency_mask: 0.25
time_mask: 0.12
dropout: 0.15
beam: 12
max_active: 2000
lm_weights: [0.8, 1, 1.2]
word_insertion_penalties: [1, 1.5, 2, 2.5, 3]
