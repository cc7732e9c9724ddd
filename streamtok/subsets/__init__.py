"""Corpora made from other corpora, with no token copied.

`choosing` lies below `Corpus`, whose methods it holds, and `unseen` above pipelines, whose states
it reads. So this file imports nothing.
"""
