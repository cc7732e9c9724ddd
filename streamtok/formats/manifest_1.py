"""All that is special about manifest version 1, which had no `.crc`, columns, pairs or companions.

The rest of its layout is that of today's, which `layout` describes.
"""

from collections.abc import Callable, Collection

from streamtok.errors import DataError
from streamtok.formats.layout import Manifest


def applies(manifest: Manifest) -> bool:
    return manifest.version == 1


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
