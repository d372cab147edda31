"""Shows a run to the person who waits for it."""
