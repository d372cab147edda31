"""GPU inventory, host-wide locks and resident workers. Knows nothing of speech or torch."""
