"""A user's torch module as a network. docs/models.md has the protocol."""
