"""From the user's words to a run's options and inputs."""
