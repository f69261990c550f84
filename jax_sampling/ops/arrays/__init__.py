"""Building blocks on arrays: the vocabulary's blocks and shards, rows, masks and argument checks."""
