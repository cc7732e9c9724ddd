"""File formats: where in its files each one keeps tokens, masks and document ends."""

from streamtok.formats.base import Probe
from streamtok.formats.detect import open_shards
from streamtok.formats.shard import DocumentIndex, OpenOptions, Shard

__all__ = ["DocumentIndex", "OpenOptions", "Probe", "Shard", "open_shards"]
