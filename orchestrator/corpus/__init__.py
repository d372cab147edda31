"""All reading of the user's input: data directories, audio, lexicons and language models."""
