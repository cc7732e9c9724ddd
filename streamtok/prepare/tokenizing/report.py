"""What a job wrote, and all that it left out."""

from dataclasses import dataclass, field
from typing import Any

from streamtok.formats.layout import Manifest


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `st.tokenize` did. Until every part of a job is done, the counts are this part's."""

    folder: str
    kind: str
    """`text`, `conversations` or `pairs`."""
    corpora: list[dict[str, Any]] = field(default_factory=list)
    """The name, dtype and counts of each split. Empty while parts are missing."""
    num_records: int
    """How many were read, those left out included."""
    left_out: dict[str, int]
    """How many records were not stored, by reason."""
    ignored: dict[str, int] = field(default_factory=dict)
    """How many records were stored without some part, as `ignore=` allowed, by part."""
    num_quoting: int
    """How many records spell out a special token, which was encoded as characters."""
    skipped_lists: list[str]
    """The files that list bad records."""
    files: dict[str, str]
    """Each file that was read, with the split that it went to."""
    files_not_read: dict[str, str]
    """Files beside the data, each with the reason."""
    engine: str
    """`gigatoken`, `tokenizers` or `bytes`."""
    missing_parts: list[int] = field(default_factory=list)


def summary(manifest: Manifest) -> dict[str, Any]:
    trained = [shard.num_trained for shard in manifest.shards if shard.num_trained is not None]
    return {
        "name": manifest.name,
        "dtype": manifest.dtype,
        "num_shards": len(manifest.shards),
        "num_tokens": manifest.num_tokens,
        "num_documents": manifest.num_documents,
        "eos_id": manifest.eos_id,
    } | ({"num_trained": sum(trained)} if trained else {})
