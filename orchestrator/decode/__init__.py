"""Decoding graphs, the search through them, and scoring."""
