"""Jobs and workers in a cluster's queue. Like `slots`, it knows nothing of speech, torch or Snakemake."""
