"""Features: computed once in shards, stored as Kaldi archives, and read back through an index."""
