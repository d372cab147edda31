# Chosen on held-out training speakers; README.md has the results.
model: tdnn
num_jobs_initial: 2
num_jobs_final: 8
num_epochs: 20
samples_per_iter: 20000
hidden_dim: 192
weight_decay: 0.3
lm_weights: [0.25, 0.5, 0.75, 1, 1.5]
# The dictionary has the article first, and these are spelt letters.
train_pronunciations: [A EY, ONE W AH N]
