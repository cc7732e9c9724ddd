"""Writes corpora: raw shards with Megatron indexes, and a manifest that comes last."""
