"""Decides which format each file is in, and opens it as that."""

from streamtok.formats import raw
from streamtok.formats.agreement import agreed_shards
from streamtok.formats.base import Claim, Format, Probe
from streamtok.formats.forbidden import refuse_forbidden_sidecars
from streamtok.formats.prepacked import as_prepacked
from streamtok.formats.readers import (
    arrow,
    datatrove,
    litdata,
    litpkds,
    llmc,
    manifest,
    mds,
    megatron,
    npy,
    olmo,
)
from streamtok.formats.shard import Shard
from streamtok.storage import File

_BY_NEIGHBOURS: tuple[Format, ...] = (
    manifest.claim,
    mds.claim,
    litdata.claim,
    megatron.claim,
    arrow.claim_saved,
    datatrove.claim,
    olmo.claim,
)
"""Formats known by a manifest or sidecar, in order of precedence. They see all files at once."""

_BY_CONTENT: tuple[Format, ...] = (npy.claim, litpkds.claim, llmc.claim, arrow.claim, raw.claim)
"""Formats known by a file's first bytes, or failing that its name. The last takes what is left."""

_HEADS_AT_ONCE = 4096


async def open_shards(files: list[File], probe: Probe) -> list[Shard]:
    """Open `files` as shards, in the order given."""
    claimed: Claim = {}
    left = await _offer(files, _BY_NEIGHBOURS, probe, claimed)
    for start in range(0, len(left), _HEADS_AT_ONCE):
        group = left[start : start + _HEADS_AT_ONCE]
        await probe.load_heads(group)
        await _offer(group, _BY_CONTENT, probe, claimed)
    refuse_forbidden_sidecars(claimed, probe)
    shards = agreed_shards({file: claimed[file] for file in files if claimed[file]}, probe)
    return await as_prepacked(shards, probe)


async def _offer(
    files: list[File], formats: tuple[Format, ...], probe: Probe, claimed: Claim
) -> list[File]:
    """Let each format in turn add to `claimed`, and return the files that none took."""
    for claim in formats:
        if files and (taken := await claim(files, probe)):
            claimed |= taken
            files = [file for file in files if file not in taken]
    return files
