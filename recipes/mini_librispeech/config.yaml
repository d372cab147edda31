objective: lfmmi
stress_marks: remove
num_epochs: 9
num_jobs_initial: 2
num_jobs_final: 4
num_jobs_step: 2
# These halve the cost of a step, which pays for a wider network. README.md says how they were chosen.
frame_subsampling_factor: 4
phone_lm_order: 3
min_biphone_count: 200
hidden_dim: 384
bottleneck_dim: 96
num_hidden_layers: 8
# Jobs side by side take fewer steps in sequence, and smaller minibatches win them back.
minibatch_size: 10
initial_effective_lrate: 0.003
final_effective_lrate: 0.00018
beam: 12
max_active: 2000
lm_weights: [0.8, 1, 1.2]
word_insertion_penalties: [1, 2, 3]
