# README.md says how these were chosen.
objective: lfmmi
model: gcnn
stress_marks: remove
hidden_dim: 224
num_hidden_layers: 6
kernel_size: 3
phone_lm_order: 3
min_biphone_count: 200
num_epochs: 18
num_jobs_initial: 2
num_jobs_final: 2
minibatch_size: 8
samples_per_iter: 200000
initial_effective_lrate: 0.003
final_effective_lrate: 0.00006
weight_decay: 0.1
perturbation: 1
dropout: 0.15
beam: 13
max_active: 3000
lm_weights: [0.8, 0.9, 1, 1.1, 1.2]
word_insertion_penalties: [0.5, 1, 1.5, 2, 2.5]
