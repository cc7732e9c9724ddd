"""Makes corpora: `writer` stores tokens, and `tokenizing` makes them from text."""
