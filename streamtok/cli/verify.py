"""`streamtok verify`: reads a whole corpus, and says exactly what could be checked."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import typer

from streamtok.cli.options import AsJson, CorpusOptions, Sources
from streamtok.cli.output import FAILED, print_each, print_fields, print_json, print_text
from streamtok.cli.wording import flags_of, with_flags
from streamtok.concurrency import map_concurrently
from streamtok.corpus import Corpus
from streamtok.corpus.digests import Digest, find_digests
from streamtok.errors import DataError, StreamtokError
from streamtok.formats import Shard
from streamtok.limits import checked_int
from streamtok.progress import progress
from streamtok.rows.text import share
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


def verify(
    context: typer.Context, sources: Sources, options: CorpusOptions, as_json: AsJson = False
) -> None:
    """Check every byte against checksums and --vocab-size, and that there is something to learn."""

    def report_on(split: str | None) -> dict[str, Any]:
        try:
            return _report(sources, options, split)
        except StreamtokError as error:
            if split == options["split"]:  # Otherwise there are more splits to go on to.
                raise
            return {"ok": False, "problems": [str(error)]}

    try:
        reports = options.for_each_split(sources, report_on)
    except StreamtokError as error:
        if as_json:
            print_json({"ok": False, "problems": [str(error)]})
        raise
    problems = [problem for report in reports.values() for problem in report["problems"]]
    if as_json:
        print_json(reports.get("", {"ok": not problems, "splits": reports, "problems": problems}))
    else:
        print_each(reports, partial(_print_report, flags_of(context)))
    if problems:
        raise typer.Exit(FAILED)


def _report(sources: list[str], options: CorpusOptions, split: str | None) -> dict[str, Any]:
    # Opened without the vocabulary, so that every bad shard is reported and not just the first.
    corpus = options.open(sources, split=split, vocab_size=None)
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


def _print_report(flags: set[str], fields: dict[str, Any], report: dict[str, Any]) -> None:
    if "num_tokens" in report:
        compared, lacking = report["num_checksums"], report["num_shards_without_checksums"]
        checksums = f"{compared:,} files compared"
        if lacking:
            none = (
                f"none for {lacking:,} of {report['num_shards']:,} shards, so damage can go unseen"
            )
            checksums = f"{checksums}; {none}" if compared else none
        fields |= {"shards": report["num_shards"], "tokens": report["num_tokens"]}
        if report["ok"] and report["num_trained"] is not None:
            fields["learnt"] = share(report["num_trained"], report["num_tokens"])
        fields["checksums"] = checksums
        fields["vocabulary"] = report["vocab_size"] or "not checked: pass --vocab-size"
    print_fields(fields | {"result": "no problem found" if report["ok"] else "FAILED"})
    for problem in report["problems"]:
        print_text(with_flags(problem, flags))
