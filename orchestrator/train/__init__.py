"""One loop of parallel jobs and merges. Only the modules that workers run import torch."""
