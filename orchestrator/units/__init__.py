"""Pronunciations for the words that a lexicon lacks."""
