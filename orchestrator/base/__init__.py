"""Files, memory and the terminal. Nothing here knows of speech."""
