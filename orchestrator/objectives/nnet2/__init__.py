"""Kaldi's nnet2 training: cross-entropy on its alignments."""
