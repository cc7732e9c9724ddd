"""Formats whose shards are listed, in order, by a JSON file in their folder or one above it."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias

from streamtok.concurrency import for_each
from streamtok.errors import DataError, printable
from streamtok.formats.base import Claim, Probe, damaged
from streamtok.formats.shard import Shard
from streamtok.storage import File, Store


class Entry(NamedTuple):
    """One shard in a list."""

    names: list[str]
    """The files that it may be in, relative to the list, best first."""
    open: Callable[[File], Awaitable[Shard]]


Parser: TypeAlias = Callable[[File, Any, Probe], list[Entry] | None]
"""Reads a JSON file's entries, or returns None if it is another format's. Errors blame it."""


async def claim_listed(files: list[File], probe: Probe, name: str, parsers: list[Parser]) -> Claim:
    """Take those of `files` that a JSON file called `name` lists, and that file itself."""
    lists = await _find_lists(files, probe, name)
    if not lists:
        return {}
    left = {(file.store, f"{file.folder}/{file.name}"): file for file in files}
    places = {file: place for place, file in enumerate(files)}

    def take(index: File, name: str) -> File | None:
        return left.pop((index.store, f"{index.folder}/{name}"), None)

    claimed: Claim = {}
    plan: dict[File, tuple[File, Entry]] = {}  # The file in whose place each stands, and its entry.
    unreadable = None
    for index in lists:
        try:
            content = await probe.json(index)
        except DataError as error:
            content, unreadable = None, error
        if (entries := _entries(index, content, parsers, probe)) is None:
            continue
        is_whole = take(index, index.name) is not None
        chosen = [[*filter(None, (take(index, name) for name in e.names))] for e in entries]
        taken = [file for group in chosen for file in group]
        claimed |= {file: [] for file in [index, *taken]}
        wanted = [(group[0], entry) for group, entry in zip(chosen, entries, strict=True) if group]
        slots = [file for file, _ in wanted]
        if is_whole:
            wanted = [*zip(await _find_all(index, entries, probe), entries, strict=True)]
            slots = [index] * len(wanted)
        # Files named one by one keep the user's order, and need not be the whole dataset.
        elif not probe.named.issuperset(taken):
            await _find_all(index, entries, probe)
            slots.sort(key=places.__getitem__)
        for slot, (file, entry) in zip(slots, wanted, strict=True):
            if file in plan:
                raise DataError(f"{file.url} is listed twice. Pass only the outermost {name}.")
            plan[file] = slot, entry
    # It may be anyone's file, and shards that no list takes are refused by `raw`. But the
    # lists below it must not stand in for it, since they may give another order.
    if unreadable and (plan or probe.named.intersection(lists)):
        raise unreadable
    shards = await for_each(lambda file: plan[file][1].open(file), plan)
    for (slot, _), shard in zip(plan.values(), shards, strict=True):
        claimed[slot].append(shard)
    return claimed


async def _find_lists(files: list[File], probe: Probe, name: str) -> list[File]:
    """Look in each file's folder and, within what the user named, above it. Outermost first."""
    examples = {(file.store, file.folder): file for file in files}
    roots = {(match.store, match.root) for match in probe.matches if match.kind != "file"}
    above: set[tuple[Store, str]] = set()
    for store, folder in examples:
        parts = folder.split("/")
        chain = [(store, "/".join(parts[:depth])) for depth in range(1, len(parts) + 1)]
        above.update(chain[next((i for i, key in enumerate(chain) if key in roots), len(chain)) :])

    async def look(key: tuple[Store, str]) -> File | None:
        if key in examples:
            return await probe.beside(examples[key], name)
        return await probe.listing.find(*key, name)

    folders = sorted(above | examples.keys(), key=lambda key: key[1])
    return [file for file in await for_each(look, folders) if file]


def _entries(index: File, content: Any, parsers: list[Parser], probe: Probe) -> list[Entry] | None:
    try:
        parsed = (parse(index, content, probe) for parse in parsers if isinstance(content, dict))
        entries = next((entries for entries in parsed if entries is not None), None)
        names = [name for entry in entries or [] for name in entry.names]
        outside = [name for name in names if {"", ".", ".."} & set(name.split("/"))]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise damaged(index, f"a field is missing or wrong ({error!r})") from error
    if outside or len(set(names)) < len(names):
        raise damaged(index, "it lists a file twice, or one outside its folder")
    return entries


async def _find_all(index: File, entries: list[Entry], probe: Probe) -> list[File]:
    async def find(entry: Entry) -> File:
        for name in entry.names:
            if "/" in name and not index.store.is_http:
                folder, _, base = f"{index.folder}/{name}".rpartition("/")
                file = await probe.listing.find(index.store, folder, base)
            else:
                file = await probe.beside(index, name)
            if file is not None:
                return file
        lost = printable(entry.names[-1])
        raise DataError(f"{index.url} lists {lost}, which is missing. Copy it, or list the others.")

    return await for_each(find, entries)
