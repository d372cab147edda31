objective: lfmmi
stress_marks: remove
num_epochs: 9
num_jobs_initial: 2
num_jobs_final: 4
