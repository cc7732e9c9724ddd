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
from streamtok.corpus.digests import find_digests
from streamtok.corpus.files import SeveralSplitsError
from streamtok.errors import DataError, StreamtokError
from streamtok.formats import Shard
from streamtok.limits import checked_int
from streamtok.progress import progress
from streamtok.space.boundaries import starts_between
from streamtok.storage import Session, with_session

_READ_TOKENS = 1 << 22
_READ_DOCUMENTS = 1 << 18
_SHARDS_AT_ONCE = 4


class _Outcome(NamedTuple):
    num_trained: int = 0
    has_target: bool = False
    problem: str = ""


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
    digests = with_session(partial(find_digests, corpus.shards))

    async def check(session: Session, number: int) -> _Outcome:
        try:
            # These come first, as they name the very file that is damaged.
            for digest in digests[number]:
                await digest.check(session)
            return await _read_through(session, corpus.shards[number], vocab_size, advance)
        except DataError as error:
            return _Outcome(problem=str(error))

    with progress(f"Verifying {corpus.num_tokens:,} tokens", corpus.num_tokens) as advance:
        outcomes = with_session(
            lambda session: map_concurrently(
                partial(check, session), range(len(digests)), at_once=_SHARDS_AT_ONCE
            )
        )
    problems = [outcome.problem for outcome in outcomes if outcome.problem]
    if not problems and not any(outcome.has_target for outcome in outcomes):
        problems.append(
            "There is nothing to learn: the mask marks no token after the first of a document. A "
            "mask is true where a token is trained on. Write it again, or pass --no-mask."
        )
    return {
        "ok": not problems,
        "num_tokens": corpus.num_tokens,
        "num_trained": sum(o.num_trained for o in outcomes) if corpus.has_mask else None,
        "num_shards": len(corpus.shards),
        "num_shards_without_checksums": digests.count([]),
        "num_checksums": sum(map(len, digests)),
        "vocab_size": vocab_size,
        "problems": problems,
    }


async def _read_through(
    session: Session, shard: Shard, vocab_size: int | None, advance: Callable[[float], None]
) -> _Outcome:
    alone = Corpus(shards=(shard,), num_tokens=shard.num_tokens, dtype=shard.dtype)
    alone = replace(alone, vocab_size=vocab_size)
    num_trained, has_target = 0, not shard.has_mask
    for start in range(0, shard.num_tokens, _READ_TOKENS):
        stop = min(shard.num_tokens, start + _READ_TOKENS)
        tokens = await alone.fetch(session, start, stop)
        if tokens.dtype.kind == "i" and (lowest := tokens.min()) < 0:
            raise DataError(
                f"{shard.url} holds the negative id {lowest} at token offset "
                f"{start + int(tokens.argmin())}. Check that it holds tokens, and not labels."
            )
        if shard.has_mask:
            mask = await alone.fetch(session, start, stop, "mask")
            num_trained += int(np.count_nonzero(mask))
            if not has_target and shard.documents is not None:
                mask[await starts_between(shard, session, start, stop)] = 0
            has_target = has_target or bool(mask.any())
        advance(stop - start)
    if index := shard.documents:
        for first in range(0, count := index.num_documents, _READ_DOCUMENTS):
            await index.ends(session, first, min(count, first + _READ_DOCUMENTS))
    return _Outcome(num_trained, has_target)
