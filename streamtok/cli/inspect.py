"""`streamtok inspect`: what a corpus holds."""

from typing import Annotated, Any

import numpy as np
from typer import Option

from streamtok.cli.options import AsJson, CorpusOptions, Sources, TokenizerName
from streamtok.cli.output import print_fields, print_json, print_table, print_text
from streamtok.corpus import Corpus
from streamtok.tokenizing.tokenizers import Tokenizer, load_tokenizer

_SAMPLE_TOKENS = 64
_SHARDS_SHOWN = 10
_BAR_WIDTH = 30
_POWERS = 1 << np.arange(62)


def inspect(
    sources: Sources,
    options: CorpusOptions,
    tokenizer: TokenizerName = None,
    samples: Annotated[int, Option(min=0, max=1000, help="How many places to show.")] = 3,
    lengths: Annotated[
        bool, Option(help="Count documents by length. Without an index, that reads every token.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Show the format, size, documents and some tokens of a corpus."""
    decoder = load_tokenizer(tokenizer) if tokenizer else None
    corpus = options.open(sources)
    has_separator = corpus.eos_id is not None or corpus.bos_id is not None
    has_documents = corpus.num_documents is not None or has_separator
    summary = _summarise_lengths(corpus) if lengths and has_documents else None
    starts = sorted({corpus.num_tokens * i // samples for i in range(samples)})
    report = {
        "format": ", ".join(dict.fromkeys(shard.format for shard in corpus.shards)),
        "dtype": corpus.dtype.name,
        "num_shards": len(corpus.shards),
        "num_tokens": corpus.num_tokens,
        "num_documents": summary["count"] if summary else corpus.num_documents,
        "has_mask": corpus.has_mask,
        "eos_id": corpus.eos_id,
        "bos_id": corpus.bos_id,
        "shards": [{"url": shard.url, "num_tokens": shard.num_tokens} for shard in corpus.shards],
        "lengths": summary,
        "samples": [_sample(corpus, start, decoder) for start in starts],
    }
    (print_json if as_json else _print_report)(report)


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


def _sample(corpus: Corpus, start: int, tokenizer: Tokenizer | None) -> dict[str, Any]:
    ids = corpus.read(start, min(corpus.num_tokens, start + _SAMPLE_TOKENS)).tolist()
    text = tokenizer and tokenizer.text_of(ids, corpus.eos_id, corpus.bos_id)
    return {"offset": start, "ids": ids, "text": text}


def _print_report(report: dict[str, Any]) -> None:
    lengths, shards = report["lengths"], report["shards"]
    fields = {
        "format": report["format"],
        "dtype": report["dtype"],
        "shards": report["num_shards"],
        "tokens": report["num_tokens"],
        "documents": report["num_documents"] or "not recorded (--eos-id or --bos-id finds them)",
        "loss mask": report["has_mask"],
    }
    fields |= {key: str(report[key]) for key in ("eos_id", "bos_id") if report[key] is not None}
    if lengths:
        fields["lengths"] = "{min:,} to {max:,}, mean {mean:,}".format_map(lengths)
    print_fields(fields)

    print_text()
    print_table(["shard", "tokens"], ([*shard.values()] for shard in shards[:_SHARDS_SHOWN]))
    if len(shards) > _SHARDS_SHOWN:
        print_text(f"and {len(shards) - _SHARDS_SHOWN:,} more, which --json lists")
    if lengths:
        most = max(row["count"] for row in lengths["histogram"])
        rows = (
            [row["min"], row["max"], row["count"], "#" * -(-_BAR_WIDTH * row["count"] // most)]
            for row in lengths["histogram"]
        )
        print_text()
        print_table(["length from", "to", "documents", ""], rows)
    for sample in report["samples"]:
        ids = " ".join(map(str, sample["ids"][:16]))
        print_text()
        print_text(f"at token {sample['offset']:,}: {sample['text'] or ids}")
