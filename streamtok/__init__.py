"""Stream token shards from disk or object storage into language-model training.

A **corpus** holds tokens, **rows** are a view of it, and a **pipeline** delivers batches of rows.
The names in `__all__` are the public API. Everything else is private and free to move.
"""

from streamtok.corpus import Corpus, open_corpus, synthetic
from streamtok.engine import Stats
from streamtok.errors import CheckpointError, DataError, StorageError, StreamtokError, UsageError
from streamtok.order import Lanes
from streamtok.pipeline import Pipeline
from streamtok.rows import Rows, windows

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "Corpus",
    "DataError",
    "Lanes",
    "Pipeline",
    "Rows",
    "Stats",
    "StorageError",
    "StreamtokError",
    "UsageError",
    "open_corpus",
    "synthetic",
    "windows",
]

_PENDING = {
    "documents": "rows.documents",
    "packed": "rows.packed",
    "varlen": "masks",
    "attention_mask": "masks",
    "flex_mask": "masks",
    "records": "rows.records",
    "pad_collate": "rows.collate",
    "split_batch": "stages",
    "write": "writer",
    "mix": "rows.mixture",
    "unseen": "pipeline.unseen",
    "data_ranks": "integrations.distributed",
}


def __getattr__(name: str) -> object:
    import importlib

    if name not in _PENDING:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"streamtok.{_PENDING[name]}"), name)
