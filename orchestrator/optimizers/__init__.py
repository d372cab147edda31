"""The optimisers inside a job."""
