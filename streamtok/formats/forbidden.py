"""A mask or index that the store forbids may well exist, so it does not count as absent."""

import re

from streamtok.errors import StorageError, name_some
from streamtok.formats.base import Claim, Probe

_MASK = re.compile(r"(\.mask|\.loss|_label_document\.bin|(labels|_mask).*\.npy)$")
_INDEX = re.compile(r"\.(idx|index|csv\.gz)$")
_WITH_SIDECARS = ("raw", "npy", "olmo", "datatrove", "megatron")


def refuse_forbidden_sidecars(claimed: Claim, probe: Probe) -> None:
    for file, names in probe.forbidden.items():
        shards = claimed.get(file)
        if shards is not None and not any(shard.format in _WITH_SIDECARS for shard in shards):
            continue
        lacking = {}
        if probe.options.mask is not False and not any(s.has_mask for s in shards or ()):
            lacking["mask=False"] = [*filter(_MASK.search, names)]
        if probe.options.document_index and not any(s.documents for s in shards or ()):
            lacking["document_index=False"] = [*filter(_INDEX.search, names)]
        if arguments := [argument for argument in lacking if lacking[argument]]:
            sidecars = sorted({name for argument in arguments for name in lacking[argument]})
            raise StorageError(
                f"The store denies access (HTTP 401 or 403) to {name_some(sidecars)} beside "
                f"{file.url}, which would hold its loss mask or document index. Get access to "
                "that, or the right to list the folder. If there is no such file, say so: pass "
                f"open_corpus {', '.join(arguments)}."
            )
