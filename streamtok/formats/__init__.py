"""File formats: where in its files each one keeps tokens, masks and document ends.

`detect` offers the files to each module of `readers`, and what is left to `raw`. They return the
shards of `shard`, which is all that the layers above see.
"""

from streamtok.formats.base import OpenOptions, Probe
from streamtok.formats.detect import open_shards
from streamtok.formats.shard import DocumentIndex, Shard

__all__ = ["DocumentIndex", "OpenOptions", "Probe", "Shard", "open_shards"]
