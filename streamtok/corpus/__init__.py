"""Corpora: shards joined into one run of tokens."""

from streamtok.corpus.corpus import Corpus
from streamtok.corpus.fingerprint import data_differences
from streamtok.corpus.opening import open_corpus, synthetic
from streamtok.space.tokens import common_dtype

__all__ = ["Corpus", "common_dtype", "data_differences", "open_corpus", "synthetic"]
