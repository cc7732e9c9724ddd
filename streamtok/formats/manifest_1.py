"""All that is special about manifest version 1, which had no `.crc`, columns, pairs or companions.

The rest of its layout is that of today's, which `layout` describes.
"""

from collections.abc import Callable, Collection

import numpy as np

from streamtok.errors import DataError
from streamtok.formats.layout import INDEX_HEADER_BYTES, Manifest, ShardRecord
from streamtok.formats.readers.megatron import MegatronIndex
from streamtok.storage import File


def applies(manifest: Manifest) -> bool:
    return manifest.version == 1


def document_index(file: File, record: ShardRecord, dtype: str) -> MegatronIndex | None:
    """Describe a shard's `.idx`, which has no checksums to be read against."""
    if not record.num_documents:
        return None
    return MegatronIndex(
        file=file,
        num_tokens=record.num_tokens,
        num_sequences=record.num_documents,
        num_documents=record.num_documents,
        token_bytes=np.dtype(dtype).itemsize,
        lengths_at=INDEX_HEADER_BYTES,
        starts_at=INDEX_HEADER_BYTES + 4 * record.num_documents,
        documents_at=None,
    )


def refuse_possible_companion(
    folder_url: str,
    old: Manifest,
    replaced: Collection[str],
    find: Callable[[str], Manifest | None],
) -> None:
    """Refuse to replace a tokenized corpus without the `val` that may have been cut from it."""
    val = find("val") if old.tokenizer and "val" not in replaced else None
    if val and applies(val) and val.tokenizer == old.tokenizer:
        raise DataError(
            f"{folder_url} also holds 'val', whose files do not say whether it was held out from "
            f"the old {old.name!r}. If so, the new one would contain it. Write both again, or "
            "move it away during this write."
        )
