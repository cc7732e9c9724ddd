"""Decides which format each file is in, and opens it as that."""

from streamtok.formats import raw
from streamtok.formats.agreement import agreed_shards, refuse_forbidden_sidecars
from streamtok.formats.base import HEAD_BYTES, Claim, Probe, for_each
from streamtok.formats.prepacked import as_prepacked
from streamtok.formats.readers import arrow, datatrove, headers, manifest, megatron, olmo, streaming
from streamtok.formats.shard import Shard
from streamtok.storage import File

_BY_NEIGHBOURS = (
    manifest.claim,
    streaming.claim,
    megatron.claim,
    arrow.claim_saved,
    datatrove.claim,
    olmo.claim,
)
"""Formats known by a manifest or sidecar, in order of precedence. They see all files at once."""

_BY_CONTENT = (headers.open_file, arrow.open_file)
"""Formats known by a file's first bytes, or failing that its name. What is left is raw."""

_HEADS_AT_ONCE = 4096


async def open_shards(files: list[File], probe: Probe) -> list[Shard]:
    """Open `files` as shards, in the order given."""
    claimed: Claim = {}
    left = files
    for claim in _BY_NEIGHBOURS:
        if left and (taken := await claim(left, probe)):
            claimed |= taken
            left = [file for file in left if file not in taken]

    async def take(pair: tuple[File, bytearray]) -> None:
        file, head = pair[0], bytes(pair[1])
        for open_file in _BY_CONTENT:
            if shard := await open_file(file, head, probe):
                break
        claimed[file] = [shard or raw.open_raw(file, head, probe)]

    for start in range(0, len(left), _HEADS_AT_ONCE):
        group = left[start : start + _HEADS_AT_ONCE]
        heads = await probe.session.read_many([(f, 0, min(f.size, HEAD_BYTES)) for f in group])
        await for_each(take, zip(group, heads, strict=True))
    refuse_forbidden_sidecars(claimed, probe)
    claimed |= await headers.mask_filling(claimed, probe)
    shards = agreed_shards({file: claimed[file] for file in files if claimed[file]}, probe)
    return await as_prepacked(shards, probe)
