"""The files of Kaldi's nnet3 chain training: models, examples and the denominator graph."""
