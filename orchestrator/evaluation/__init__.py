"""The dev WER and objective of checkpoints, measured beside the training."""
