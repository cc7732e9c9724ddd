"""Stream token shards from disk or object storage into language-model training.

A **corpus** holds tokens, **rows** are a view of it, and a **pipeline** delivers batches of rows.
The names in `__all__`, and the trainer glue in `streamtok.integrations`, are the public API.
Everything else is private and free to move.
"""

from streamtok.corpus import Corpus, open_corpus, synthetic
from streamtok.engine import Stats
from streamtok.errors import CheckpointError, DataError, StorageError, StreamtokError, UsageError
from streamtok.integrations.distributed import data_ranks
from streamtok.masks import attention_mask, flex_block_mask, flex_mask, varlen
from streamtok.mixing import mix
from streamtok.order import Lanes
from streamtok.pipeline import Pipeline
from streamtok.prepare.tokenizing.api import tokenize
from streamtok.prepare.writer.writing import write
from streamtok.rows import Rows, documents, packed, pairs, windows
from streamtok.rows.collate import pad_collate
from streamtok.rows.records import records
from streamtok.stages import split_batch
from streamtok.subsets.unseen import unseen

__version__ = "0.3.0"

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
    "attention_mask",
    "data_ranks",
    "documents",
    "flex_block_mask",
    "flex_mask",
    "mix",
    "open_corpus",
    "packed",
    "pad_collate",
    "pairs",
    "records",
    "split_batch",
    "synthetic",
    "tokenize",
    "unseen",
    "varlen",
    "windows",
    "write",
]
