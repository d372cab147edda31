"""Kaldi-style speech recognition recipes that keep a few GPUs busy."""
