num_jobs_initial: 2
num_jobs_final: 4
num_epochs: 4
samples_per_iter: 10000
hidden_dim: 128
num_hidden_layers: 4
initial_effective_lrate: 0.005
final_effective_lrate: 0.0005
