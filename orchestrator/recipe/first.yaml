# The defaults of experiments that have no record of their own. Stored experiments rely on every line: change none.
# A new option gets a line under `options`, with the value that behaves as korch did before it existed.
recipes:
  an4:
    num_jobs_initial: 2
    num_jobs_final: 8
    num_epochs: 16
    samples_per_iter: 20000
    initial_effective_lrate: 0.005
    final_effective_lrate: 0.0003
    hidden_dim: 192
    weight_decay: 0.3
    lm_weights: [0.25, 0.5, 0.75, 1, 1.5]
  digits:
    num_jobs_initial: 2
    num_jobs_final: 4
    num_epochs: 4
    samples_per_iter: 10000
    hidden_dim: 128
    num_hidden_layers: 4
    initial_effective_lrate: 0.005
    final_effective_lrate: 0.0005
objectives:
  ce:
    model: pnorm
    optimizer: natural
    dev_fraction: 0.03
    speeds: [1.0]
    frame_subsampling_factor: 1
    num_hidden_layers: 3
    num_epochs: 15
    num_jobs_initial: 1
    initial_effective_lrate: 0.01
    final_effective_lrate: 0.001
    minibatch_size: 128
    dropout: 0.0
    weight_decay: 0.0
    frequency_mask: 0.0
    time_mask: 0.0
    beam: 15.0
    lm_weights: [8.0, 10.0, 12.0, 14.0, 16.0]
    word_insertion_penalties: [0.0, 0.5]
options:
  text_case: keep
  punctuation: keep
  stress_marks: keep
  unknown_words: leave_out
  case_sensitive: true
  train_pronunciations: []
  conv_channels: 0
  newton_schulz_steps: 5
  dev_fraction: 0.1
  feature_type: fbank
  speeds: [0.9, 1.0, 1.1]
  frame_subsampling_factor: 3
  objective: ctc
  model: tdnn
  hidden_dim: 256
  num_hidden_layers: 5
  cmvn: speaker
  norm_vars: false
  optimizer: muon
  splice_indexes: 'layer0/-4:-3:-2:-1:0:1:2:3:4 layer2/-5:-1:3'
  pnorm_input_dim: 3000
  pnorm_output_dim: 300
  bias_stddev: 0.5
  presoftmax_prior_scale_power: -0.25
  lda_dim: null
  within_class_factor: 0.0001
  add_layers_period: 2
  mix_up: 0
  num_epochs: 10
  num_jobs_initial: 2
  num_jobs_final: 8
  num_jobs_step: 1
  initial_effective_lrate: 0.002
  final_effective_lrate: 0.0001
  samples_per_iter: 400000
  minibatch_size: 16
  frames_per_eg: 8
  shared_labels: 2
  max_change_per_sample: 0.075
  alpha: 4.0
  num_samples_history: 2000.0
  update_period: 4
  precondition_rank_in: 20
  precondition_rank_out: 80
  prior_subset_size: 100000
  dropout: 0.1
  weight_decay: 0.1
  frequency_mask: 0.2
  time_mask: 0.05
  max_models_combine: 20
  early_stopping: 0
  seed: 0
  search: beam
  beam: 16.0
  max_active: 7000
  lm_weights: [0.4, 0.7, 1.0, 1.3, 1.6]
  word_insertion_penalties: [-2.0, -1.0, 0.0, 1.0]
  bottleneck_dim: 64
  phone_context: biphone
  min_biphone_count: 100
  phone_lm_order: 4
  num_extra_lm_states: 2000
  leaky_hmm_coefficient: 0.1
  l2_regularize: 5.0e-5
  xent_regularize: 0.1
  xent_score_weight: 0.0
