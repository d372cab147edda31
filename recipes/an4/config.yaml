num_jobs_initial: 2
num_jobs_final: 8
num_epochs: 12
samples_per_iter: 20000
initial_effective_lrate: 0.005
final_effective_lrate: 0.0003
