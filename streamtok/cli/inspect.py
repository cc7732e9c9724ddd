"""`streamtok inspect`: what a corpus holds."""

from functools import partial
from typing import Annotated, Any

import numpy as np
from typer import Option

from streamtok.cli.options import CorpusOptions, Sources, TokenizerName
from streamtok.cli.output import Result, lines_of
from streamtok.corpus import Corpus
from streamtok.prepare.tokenizing.tokenizers import Tokenizer
from streamtok.rows.text import describe_tokens, share, tokenizer_for
from streamtok.space.columns import column_names
from streamtok.storage import Session, with_session

_SAMPLE_TOKENS = 64
_MOST_SAMPLE_TOKENS = 1024
_MASK_READS = 64
_MASK_READ_TOKENS = 1 << 20
_POWERS = 1 << np.arange(62)


def inspect(
    sources: Sources,
    options: CorpusOptions,
    tokenizer: TokenizerName = None,
    samples: Annotated[int, Option(min=0, max=1000, help="How many places to show.")] = 3,
    lengths: Annotated[
        bool, Option(help="Count documents by length. Without an index, that reads every token.")
    ] = True,
) -> Result:
    """Show the format, size, documents and some tokens of a corpus, or of each split."""
    describe = partial(_describe, tokenizer=tokenizer, samples=samples, lengths=lengths)
    report = options.report_on_splits(
        sources, lambda split: describe(options.open(sources, split=split))
    )
    return report, lines_of(report)


def _describe(corpus: Corpus, tokenizer: str | None, samples: int, lengths: bool) -> dict[str, Any]:
    decoder = tokenizer_for([corpus], tokenizer)
    has_separator = corpus.eos_id is not None or corpus.bos_id is not None
    has_documents = corpus.num_documents is not None or has_separator
    summary = _summarise_lengths(corpus) if lengths and has_documents else None
    starts = sorted({corpus.num_tokens * i // samples for i in range(samples)})
    tokenizers = {str(shard.tokenizer.get("name")) for shard in corpus.shards if shard.tokenizer}
    return {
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


async def _count_trained(corpus: Corpus, session: Session) -> dict[str, Any]:
    """Count the tokens that the mask marks. Unless manifests say, a large corpus is sampled."""
    size, counts = corpus.num_tokens, [shard.num_trained for shard in corpus.shards]
    found, among = sum(filter(None, counts)), size
    if None in counts:
        found = among = 0
        for start in range(0, size, max(_MASK_READ_TOKENS, size // _MASK_READS)):
            mask = await corpus.fetch(session, start, min(size, start + _MASK_READ_TOKENS), "mask")
            found, among = found + int(np.count_nonzero(mask)), among + len(mask)
    return {"count": found, "among": among, "share": share(found, among)}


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
