"""Training examples, as indexes into features that are stored once."""
