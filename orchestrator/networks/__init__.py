"""The networks that an objective can train."""
