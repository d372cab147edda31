"""One experiment's directory and its state."""
