"""`streamtok inspect` and `verify`: what a corpus holds, and whether it is sound."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
from typer import Option

from streamtok.cli.options import CorpusOptions, Sources, TokenizerName
from streamtok.cli.output import Result, fields, table
from streamtok.concurrency import map_concurrently
from streamtok.corpus import Corpus
from streamtok.corpus.digests import find_digests
from streamtok.corpus.files import SeveralSplitsError
from streamtok.errors import DataError, StreamtokError
from streamtok.formats import Shard
from streamtok.limits import checked_int
from streamtok.prepare.tokenizing.tokenizers import Tokenizer
from streamtok.progress import progress
from streamtok.rows.text import as_text, describe_tokens, marked_lines, share, tokenizer_for
from streamtok.space.boundaries import starts_between
from streamtok.space.columns import column_names
from streamtok.storage import Session, with_session

_SAMPLE_TOKENS = 64
_MOST_SAMPLE_TOKENS = 1024
_MASK_READS = 64
_MASK_READ_TOKENS = 1 << 20
_SHARDS_SHOWN = 10
_BAR_WIDTH = 30
_POWERS = 1 << np.arange(62)
_READ_TOKENS = 1 << 22
_READ_DOCUMENTS = 1 << 18
_SHARDS_AT_ONCE = 4


def inspect(
    sources: Sources,
    options: CorpusOptions,
    tokenizer: TokenizerName = None,
    samples: Annotated[int, Option(min=0, max=1000, help="How many places to show.")] = 3,
    lengths: Annotated[bool, Option(help="Measure documents, which may read every token.")] = True,
) -> Result:
    """Show the format, size, documents and some tokens of a corpus, or of each split."""
    return options.for_each_split(
        sources,
        lambda split: _inspect(options.open(sources, split=split), tokenizer, samples, lengths),
    )


def _inspect(corpus: Corpus, tokenizer: str | None, samples: int, lengths: bool) -> Result:
    decoder = tokenizer_for([corpus], tokenizer)
    has_separator = corpus.eos_id is not None or corpus.bos_id is not None
    has_documents = corpus.num_documents is not None or has_separator
    summary = _summarise_lengths(corpus) if lengths and has_documents else None
    starts = sorted({corpus.num_tokens * i // samples for i in range(samples)})
    tokenizers = {str(shard.tokenizer.get("name")) for shard in corpus.shards if shard.tokenizer}
    report = {
        "format": ", ".join(dict.fromkeys(shard.format for shard in corpus.shards)),
        "dtype": corpus.dtype.name,
        "num_shards": len(corpus.shards),
        "num_tokens": corpus.num_tokens,
        "num_documents": summary["count"] if summary else corpus.num_documents,
        "has_mask": corpus.has_mask,
        "trained": with_session(partial(_count_trained, corpus)) if corpus.has_mask else None,
        "pairs": all(shard.pairs for shard in corpus.shards),
        "columns": column_names(corpus),
        "tokenizer": ", ".join(sorted(tokenizers)) or None,
        "eos_id": corpus.eos_id,
        "bos_id": corpus.bos_id,
        "shards": [{"url": shard.url, "num_tokens": shard.num_tokens} for shard in corpus.shards],
        "lengths": summary,
        "samples": [with_session(partial(_sample, corpus, start, decoder)) for start in starts],
    }
    return report, _describe(report)


def _describe(report: dict[str, Any]) -> list[str]:
    lengths, trained, shards = report["lengths"], report["trained"], report["shards"]
    facts = {
        "format": report["format"],
        "dtype": report["dtype"],
        "shards": report["num_shards"],
        "tokens": report["num_tokens"],
        "documents": report["num_documents"] or "not recorded (--eos-id or --bos-id finds them)",
        "lengths": lengths and "{min:,} to {max:,}, mean {mean:,}".format_map(lengths),
        "loss mask": report["has_mask"],
        "learnt": trained and share(trained["count"], trained["among"]),
        "pairs": report["pairs"] or None,
        "columns": ", ".join(report["columns"]) or None,
    }
    if trained and trained["among"] < report["num_tokens"]:
        facts["learnt"] += ", in a sample"
    facts |= {key: report[key] for key in ("tokenizer", "eos_id", "bos_id")}
    lines = [*fields(facts), "", *table(shards[:_SHARDS_SHOWN])]
    if len(shards) > _SHARDS_SHOWN:
        lines.append(f"and {len(shards) - _SHARDS_SHOWN:,} more, which --json lists")
    if lengths:
        most, rows = max(row["count"] for row in lengths["histogram"]), []
        for shortest, longest, count in map(dict.values, lengths["histogram"]):
            bar = "#" * math.ceil(_BAR_WIDTH * count / most)
            rows.append({"length from": shortest, "to": longest, "documents": count, "": bar})
        lines += ["", *table(rows)]
    for sample in report["samples"]:
        shown = marked_lines(sample["runs"]) if sample["runs"] else [as_text(sample, 16)]
        lines += ["", f"at token {sample['offset']:,}:", *(f"  {line}" for line in shown)]
    return lines


async def _count_trained(corpus: Corpus, session: Session) -> dict[str, Any]:
    """Count the tokens that the mask marks. Unless manifests say, a large corpus is sampled."""
    size, counts = corpus.num_tokens, [shard.num_trained for shard in corpus.shards]
    found, among = sum(filter(None, counts)), size
    if None in counts:
        found = among = 0
        for start in range(0, size, max(_MASK_READ_TOKENS, size // _MASK_READS)):
            mask = await corpus.fetch(session, start, min(size, start + _MASK_READ_TOKENS), "mask")
            found, among = found + int(np.count_nonzero(mask)), among + len(mask)
    return {"count": found, "among": among}


def _summarise_lengths(corpus: Corpus) -> dict[str, Any]:
    counts = np.zeros(len(_POWERS) + 1, np.int64)
    shortest, longest, start = corpus.num_tokens, 0, 0
    for ends in corpus.document_ends():
        lengths, start = np.diff(ends, prepend=start), int(ends[-1])
        counts += np.bincount(_POWERS.searchsorted(lengths, "right"), minlength=len(counts))
        shortest, longest = min(shortest, int(lengths.min())), max(longest, int(lengths.max()))
    return {
        "count": int(counts.sum()),
        "min": shortest,
        "mean": round(corpus.num_tokens / int(counts.sum()), 1),
        "max": longest,
        "histogram": [
            {"min": (1 << bits) >> 1, "max": (1 << bits) - 1, "count": int(counts[bits])}
            for bits in range(shortest.bit_length(), longest.bit_length() + 1)
        ],
    }


async def _sample(
    corpus: Corpus, start: int, tokenizer: Tokenizer | None, session: Session
) -> dict[str, Any]:
    length, trained = _SAMPLE_TOKENS, None
    if corpus.has_mask:  # A prompt alone would show nothing of what is learnt.
        stop = min(corpus.num_tokens, start + _MOST_SAMPLE_TOKENS)
        mask = await corpus.fetch(session, start, stop, "mask") != 0
        length += int(mask.argmax())
        trained = mask[:length].tolist()
    ids = await corpus.fetch(session, start, min(corpus.num_tokens, start + length))
    return {"offset": start} | describe_tokens(ids.tolist(), trained, corpus, tokenizer)


class _Outcome(NamedTuple):
    num_trained: int = 0
    has_target: bool = False
    problem: str = ""


def verify(sources: Sources, options: CorpusOptions) -> Result:
    """Check every byte against checksums and --vocab-size, and that there is something to learn."""
    report, lines = options.for_each_split(sources, partial(_verify, sources, options))
    if splits := report.get("splits"):
        problems = [problem for split in splits.values() for problem in split["problems"]]
        report |= {"ok": not problems, "problems": problems}
    return report, lines


def _verify(sources: list[str], options: CorpusOptions, split: str | None) -> Result:
    try:
        # Without the vocabulary, so that every bad shard is reported and not just the first.
        corpus = options.open(sources, split=split, vocab_size=None)
    except StreamtokError as error:
        if isinstance(error, SeveralSplitsError):
            raise
        return {"ok": False, "problems": [str(error)]}, fields({"result": "FAILED"})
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
    num_trained = sum(outcome.num_trained for outcome in outcomes)
    num_shards, num_lacking = len(corpus.shards), digests.count([])
    checksums = f"{sum(map(len, digests)):,} files compared"
    if num_lacking:
        checksums += f"; none for {num_lacking:,} of {num_shards:,} shards, so damage can go unseen"
    learnt = share(num_trained, corpus.num_tokens)
    facts = {
        "shards": num_shards,
        "tokens": corpus.num_tokens,
        "learnt": learnt if corpus.has_mask and not problems else None,
        "checksums": checksums,
        "vocabulary": vocab_size or "not checked: pass --vocab-size",
        "result": "FAILED" if problems else "no problem found",
    }
    report = {
        "ok": not problems,
        "num_tokens": corpus.num_tokens,
        "num_trained": num_trained if corpus.has_mask else None,
        "num_shards": num_shards,
        "num_shards_without_checksums": num_lacking,
        "num_checksums": sum(map(len, digests)),
        "vocab_size": vocab_size,
        "problems": problems,
    }
    return report, fields(facts)


async def _read_through(
    session: Session, shard: Shard, vocab_size: int | None, advance: Callable[[float], None]
) -> _Outcome:
    alone = Corpus(
        shards=(shard,), num_tokens=shard.num_tokens, dtype=shard.dtype, vocab_size=vocab_size
    )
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
