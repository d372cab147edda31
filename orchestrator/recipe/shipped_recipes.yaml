# The recipes as korch ships them, to tell a user's edits from a release's.
# `python -m tests.defaults.test_kept` writes orchestrator/defaults/shipped_recipes.yaml from recipes/.
an4:
  num_jobs_initial: 2
  num_jobs_final: 8
  num_epochs: 20
  samples_per_iter: 20000
  hidden_dim: 192
  weight_decay: 0.3
  lm_weights:
  - 0.25
  - 0.5
  - 0.75
  - 1
  - 1.5
  train_pronunciations:
  - A EY
  - ONE W AH N
an4_chain:
  num_jobs_initial: 2
  num_jobs_final: 8
  num_epochs: 20
  samples_per_iter: 20000
  hidden_dim: 192
  weight_decay: 0.3
  lm_weights:
  - 0.75
  - 1
  - 1.5
  - 2
  train_pronunciations: []
  objective: lfmmi
  phone_lm_order: 3
  min_biphone_count: 30
  xent_score_weight: 0.5
  word_insertion_penalties:
  - -1
  - 0
  - 1
  model: tdnnf
  num_hidden_layers: 6
  conv_channels: 32
  minibatch_size: 16
  initial_effective_lrate: 0.005
  final_effective_lrate: 0.0003
digits:
  num_jobs_initial: 2
  num_jobs_final: 4
  num_epochs: 4
  samples_per_iter: 10000
  hidden_dim: 128
  num_hidden_layers: 4
  initial_effective_lrate: 0.005
  final_effective_lrate: 0.0005
librispeech:
  hidden_dim: 512
  num_hidden_layers: 10
mini_librispeech:
  objective: lfmmi
  stress_marks: remove
  num_epochs: 9
  num_jobs_initial: 2
  num_jobs_final: 4
  num_jobs_step: 2
  frame_subsampling_factor: 4
  phone_lm_order: 3
  min_biphone_count: 200
  hidden_dim: 384
  bottleneck_dim: 96
  num_hidden_layers: 8
  minibatch_size: 10
  initial_effective_lrate: 0.003
  final_effective_lrate: 0.00018
  beam: 14
  max_active: 5000
  lm_weights:
  - 0.8
  - 1
  - 1.2
  word_insertion_penalties:
  - 0.5
  - 1
mini_librispeech_large:
  objective: lfmmi
  stress_marks: remove
  num_epochs: 20
  num_jobs_initial: 2
  num_jobs_final: 4
  num_jobs_step: 2
  frame_subsampling_factor: 3
  phone_lm_order: 4
  min_biphone_count: 100
  hidden_dim: 1536
  bottleneck_dim: 256
  num_hidden_layers: 16
  minibatch_size: 32
  initial_effective_lrate: 0.003
  final_effective_lrate: 0.00018
  beam: 14
  max_active: 5000
  lm_weights:
  - 0.8
  - 1
  - 1.2
  word_insertion_penalties:
  - 0.5
  - 1
  model: tdnnf
  samples_per_iter: 1400000
