"""Writes corpora: raw shards with Megatron indexes, and a manifest that comes last."""

from streamtok.prepare.writer.writing import DEFAULT_SHARD_TOKENS, write

__all__ = ["DEFAULT_SHARD_TOKENS", "write"]
