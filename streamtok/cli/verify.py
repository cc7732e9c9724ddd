"""`streamtok verify`: reads a whole corpus, and says exactly what could be checked."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import typer

from streamtok.cli.options import AsJson, CorpusOptions, Sources
from streamtok.cli.output import FAILED, print_fields, print_json, print_text
from streamtok.concurrency import in_thread, map_concurrently
from streamtok.corpus import Corpus
from streamtok.errors import DataError, StreamtokError
from streamtok.formats import Shard
from streamtok.formats.readers.manifest import WrittenShard
from streamtok.limits import checked_int
from streamtok.progress import progress
from streamtok.storage import File, Session, with_session

_READ_BYTES = 16 << 20
_READ_DOCUMENTS = 1 << 18
_SHARDS_AT_ONCE = 4


def verify(sources: Sources, options: CorpusOptions, as_json: AsJson = False) -> None:
    """Check every byte against checksums and --vocab-size."""
    # Opened without the vocabulary, so that every bad shard is reported and not just the first.
    try:
        corpus = replace(options, vocab_size=None).open(sources)
    except StreamtokError as error:
        if as_json:
            print_json({"ok": False, "problems": [str(error)]})
        raise
    vocab_size = _vocab_size(corpus, options.vocab_size)
    with progress(f"Verifying {corpus.num_tokens:,} tokens", corpus.num_tokens) as advance:

        async def check_all(session: Session) -> list[list[str]]:
            check = partial(_problems, session, vocab_size, advance)
            return await map_concurrently(check, corpus.shards, at_once=_SHARDS_AT_ONCE)

        problems = [problem for found in with_session(check_all) for problem in found]
    written = [shard for shard in corpus.shards if isinstance(shard, WrittenShard)]
    report = {
        "ok": not problems,
        "num_tokens": corpus.num_tokens,
        "num_shards": len(corpus.shards),
        "num_shards_without_checksums": len(corpus.shards) - len(written),
        "num_checksums": sum(len(shard.checksums) for shard in written),
        "vocab_size": vocab_size,
        "problems": problems,
    }
    (print_json if as_json else _print_report)(report)
    if problems:
        raise typer.Exit(FAILED)


def _vocab_size(corpus: Corpus, given: int | None) -> int | None:
    """Return the size given, or else that of the one tokenizer that made all the shards."""
    if given is not None:
        return checked_int("--vocab-size", given, 1)
    tokenizers = [getattr(shard, "tokenizer", None) or {} for shard in corpus.shards]
    sizes = {tokenizer.get("vocab_size") for tokenizer in tokenizers}
    return sizes.pop() if len(sizes) == 1 else None


async def _problems(
    session: Session, vocab_size: int | None, advance: Callable[[float], None], shard: Shard
) -> list[str]:
    expected = shard.checksums if isinstance(shard, WrittenShard) else {}
    problems = []
    found: dict[File, str] = {}
    try:
        digest = await _check_tokens(session, shard, vocab_size, advance)
        if isinstance(shard, WrittenShard):
            found[shard.tokens.file] = digest
        if index := shard.documents:
            for first in range(0, index.num_documents, _READ_DOCUMENTS):
                await index.ends(session, first, min(index.num_documents, first + _READ_DOCUMENTS))
    except DataError as error:
        problems.append(str(error))
    for file, checksum in expected.items():
        if (found.get(file) or await _checksum(session, file)) != checksum:
            problems.append(
                f"{file.url} does not match the checksum it was written with. Copy it again."
            )
    return problems


async def _check_tokens(
    session: Session, shard: Shard, vocab_size: int | None, advance: Callable[[float], None]
) -> str:
    """Read a shard's tokens and mask, and return the checksum of the tokens as we store them."""
    alone = Corpus(shards=(shard,), num_tokens=shard.num_tokens, dtype=shard.dtype)
    alone = replace(alone, vocab_size=vocab_size)
    digest = hashlib.sha256()
    step = _READ_BYTES // shard.dtype.itemsize
    for start in range(0, shard.num_tokens, step):
        stop = min(shard.num_tokens, start + step)
        tokens = await alone.fetch(session, start, stop)
        if tokens.dtype.kind == "i" and (lowest := tokens.min()) < 0:
            raise DataError(
                f"{shard.url} holds the negative id {lowest} at token offset "
                f"{start + int(tokens.argmin())}. Check that it holds tokens, and not labels."
            )
        if isinstance(shard, WrittenShard):
            stored = tokens.astype(shard.tokens.dtype, copy=False)
            await in_thread(partial(digest.update, stored.data))
        elif shard.has_mask:
            await alone.fetch(session, start, stop, "mask")
        advance(stop - start)
    return digest.hexdigest()


async def _checksum(session: Session, file: File) -> str:
    digest = hashlib.sha256()
    for start in range(0, file.size, _READ_BYTES):
        data = await session.read(file, start, min(file.size, start + _READ_BYTES))
        await in_thread(partial(digest.update, data))
    return digest.hexdigest()


def _print_report(report: dict[str, Any]) -> None:
    compared, lacking = report["num_checksums"], report["num_shards_without_checksums"]
    checksums = f"{compared:,} files compared"
    if lacking:
        none = f"none for {lacking:,} of {report['num_shards']:,} shards, so damage can go unseen"
        checksums = f"{checksums}; {none}" if compared else none
    vocab_size = report["vocab_size"]
    print_fields(
        {
            "shards": report["num_shards"],
            "tokens": report["num_tokens"],
            "checksums": checksums,
            "vocabulary": vocab_size or "not checked: pass --vocab-size",
            "result": "no problem found" if report["ok"] else "FAILED",
        }
    )
    for problem in report["problems"]:
        print_text(problem)
