"""`streamtok verify`: reads a whole corpus, and says exactly what could be checked."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamtok.cli.options import CorpusOptions, Sources
from streamtok.cli.output import Result, lines_of
from streamtok.concurrency import map_concurrently
from streamtok.corpus import Corpus
from streamtok.corpus.digests import Digest, find_digests
from streamtok.corpus.files import SeveralSplitsError
from streamtok.errors import DataError, StreamtokError
from streamtok.formats import Shard
from streamtok.limits import checked_int
from streamtok.progress import progress
from streamtok.space.indexes import starts_between
from streamtok.storage import Session, with_session

_READ_BYTES = 16 << 20
_READ_DOCUMENTS = 1 << 18
_SHARDS_AT_ONCE = 4


class _Outcome(NamedTuple):
    problems: list[str]
    num_checksums: int
    num_trained: int = 0
    has_target: bool = False


def verify(sources: Sources, options: CorpusOptions) -> Result:
    """Check every byte against checksums and --vocab-size, and that there is something to learn."""
    report = options.report_on_splits(sources, partial(_report, sources, options))
    if splits := report.get("splits"):
        problems = [problem for split in splits.values() for problem in split["problems"]]
        report |= {"ok": not problems, "problems": problems}
    return report, lines_of(report)


def _report(sources: list[str], options: CorpusOptions, split: str | None) -> dict[str, Any]:
    try:
        # Without the vocabulary, so that every bad shard is reported and not just the first.
        corpus = options.open(sources, split=split, vocab_size=None)
    except StreamtokError as error:
        if isinstance(error, SeveralSplitsError):
            raise
        return {"ok": False, "problems": [str(error)]}
    given = options["vocab_size"]
    vocab_size = corpus.vocab_size if given is None else checked_int("vocab_size", given, 1)
    with progress(f"Verifying {corpus.num_tokens:,} tokens", corpus.num_tokens) as advance:

        async def check_all(session: Session) -> list[_Outcome]:
            work = zip(corpus.shards, await find_digests(corpus.shards, session), strict=True)
            check = partial(_check, session, vocab_size, advance)
            return await map_concurrently(lambda pair: check(*pair), work, at_once=_SHARDS_AT_ONCE)

        outcomes = with_session(check_all)
    problems = [problem for outcome in outcomes for problem in outcome.problems]
    num_trained = sum(outcome.num_trained for outcome in outcomes)
    if not problems and not any(outcome.has_target for outcome in outcomes):
        problems.append(
            f"There is nothing to learn from {corpus.shards[0].url} or any shard after it: the "
            "mask marks no token after the first of a document, so the loss would be 0. A mask is "
            "true where a token is trained on. Write it again, or pass --no-mask."
        )
    return {
        "ok": not problems,
        "num_tokens": corpus.num_tokens,
        "num_trained": num_trained if corpus.has_mask else None,
        "num_shards": len(corpus.shards),
        "num_shards_without_checksums": sum(not outcome.num_checksums for outcome in outcomes),
        "num_checksums": sum(outcome.num_checksums for outcome in outcomes),
        "vocab_size": vocab_size,
        "problems": problems,
    }


async def _check(
    session: Session,
    vocab_size: int | None,
    advance: Callable[[float], None],
    shard: Shard,
    digests: list[Digest],
) -> _Outcome:
    # These come first, as they name the very file that is damaged.
    problems = [str(digest.mismatch()) for digest in digests if not await digest.matches(session)]
    learnt = 0, False
    try:
        if not problems:
            learnt = await _read_through(session, shard, vocab_size, advance)
            if index := shard.documents:
                for first in range(0, count := index.num_documents, _READ_DOCUMENTS):
                    await index.ends(session, first, min(count, first + _READ_DOCUMENTS))
    except DataError as error:
        problems.append(str(error))
    return _Outcome(problems, len(digests), *learnt)


async def _read_through(
    session: Session, shard: Shard, vocab_size: int | None, advance: Callable[[float], None]
) -> tuple[int, bool]:
    """Check a shard's tokens. Return how many are trained on, and whether any can be predicted."""
    alone = Corpus(shards=(shard,), num_tokens=shard.num_tokens, dtype=shard.dtype)
    alone = replace(alone, vocab_size=vocab_size)
    num_trained = 0 if shard.has_mask else shard.num_tokens
    has_target = num_trained > 0
    step = _READ_BYTES // shard.dtype.itemsize
    for start in range(0, shard.num_tokens, step):
        stop = min(shard.num_tokens, start + step)
        tokens = await alone.fetch(session, start, stop)
        if tokens.dtype.kind == "i" and (lowest := tokens.min()) < 0:
            raise DataError(
                f"{shard.url} holds the negative id {lowest} at token offset "
                f"{start + int(tokens.argmin())}. Check that it holds tokens, and not labels."
            )
        if shard.has_mask:
            mask = await alone.fetch(session, start, stop, "mask")
            num_trained += int(np.count_nonzero(mask))
            if not has_target and mask.any():
                if shard.documents is not None:
                    mask[await starts_between(shard, session, start, stop)] = 0
                has_target = bool(mask.any())
        advance(stop - start)
    return num_trained, has_target
