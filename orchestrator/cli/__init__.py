"""The `korch` command: parse, call, print."""
