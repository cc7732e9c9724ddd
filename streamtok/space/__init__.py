"""One run of tokens over many shards, and where its documents end. A `Corpus` is built on it."""
