"""Corpora: shards joined into one run of tokens."""

from streamtok.corpus.corpus import Channel, Corpus, common_dtype
from streamtok.corpus.fingerprint import data_differences
from streamtok.corpus.opening import open_corpus, synthetic

__all__ = ["Channel", "Corpus", "common_dtype", "data_differences", "open_corpus", "synthetic"]
