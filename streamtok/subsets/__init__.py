"""Corpora made from other corpora, with no token copied.

`selecting` lies below `Corpus`, whose method it is, and `unseen` above pipelines, whose states it
reads. So this file imports nothing.
"""
