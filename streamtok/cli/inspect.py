"""`streamtok inspect`: what a corpus holds."""

from functools import partial
from typing import Annotated, Any

import numpy as np
from typer import Option

from streamtok.cli.options import AsJson, CorpusOptions, Sources, TokenizerName
from streamtok.cli.output import print_each, print_fields, print_json, print_table, print_text
from streamtok.corpus import Corpus
from streamtok.prepare.tokenizing.tokenizers import Tokenizer
from streamtok.rows.text import as_text, describe_tokens, marked_lines, share, tokenizer_for
from streamtok.space.columns import column_names
from streamtok.storage import Session, with_session

_SAMPLE_TOKENS = 64
_MOST_SAMPLE_TOKENS = 1024
_MASK_READS = 64
_MASK_READ_TOKENS = 1 << 20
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
    """Show the format, size, documents and some tokens of a corpus, or of each split."""
    corpora = options.for_each_split(sources, lambda split: options.open(sources, split=split))
    decoder = tokenizer_for(corpora.values(), tokenizer)
    reports = {name: _report(corpus, decoder, samples, lengths) for name, corpus in corpora.items()}
    if as_json:
        print_json(reports.get("", {"splits": reports}))
    else:
        print_each(reports, _print_report)


def _report(
    corpus: Corpus, decoder: Tokenizer | None, samples: int, lengths: bool
) -> dict[str, Any]:
    has_separator = corpus.eos_id is not None or corpus.bos_id is not None
    has_documents = corpus.num_documents is not None or has_separator
    summary = _summarise_lengths(corpus) if lengths and has_documents else None
    starts = sorted({corpus.num_tokens * i // samples for i in range(samples)})
    recorded = (shard.tokenizer or {} for shard in corpus.shards)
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
        "tokenizer": ", ".join({str(record.get("name")): 0 for record in recorded if record})
        or None,
        "eos_id": corpus.eos_id,
        "bos_id": corpus.bos_id,
        "shards": [{"url": shard.url, "num_tokens": shard.num_tokens} for shard in corpus.shards],
        "lengths": summary,
        "samples": [with_session(partial(_sample, corpus, start, decoder)) for start in starts],
    }


async def _count_trained(corpus: Corpus, session: Session) -> dict[str, int]:
    """Count the tokens that the mask marks. Unless manifests say, a large corpus is sampled."""
    size = corpus.num_tokens
    counts = [shard.num_trained for shard in corpus.shards]
    if None not in counts:
        return {"count": sum(filter(None, counts)), "among": size}
    starts = range(0, size, max(_MASK_READ_TOKENS, size // _MASK_READS))
    found = among = 0
    for start in starts:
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


def _print_report(fields: dict[str, Any], report: dict[str, Any]) -> None:
    lengths, shards = report["lengths"], report["shards"]
    fields |= {
        "format": report["format"],
        "dtype": report["dtype"],
        "shards": report["num_shards"],
        "tokens": report["num_tokens"],
        "documents": report["num_documents"] or "not recorded (--eos-id or --bos-id finds them)",
        "loss mask": report["has_mask"],
    }
    if trained := report["trained"]:
        sampled = ", in a sample" if trained["among"] < report["num_tokens"] else ""
        fields["learnt"] = share(trained["count"], trained["among"]) + sampled
    if report["pairs"] and report["num_documents"]:
        fields["pairs"] = report["num_documents"] // 2
    if report["columns"]:
        fields["columns"] = ", ".join(report["columns"])
    optional = ("tokenizer", "eos_id", "bos_id")
    fields |= {key: str(report[key]) for key in optional if report[key] is not None}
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
        print_text()
        if sample["runs"] is None:
            print_text(f"at token {sample['offset']:,}: {as_text(sample, 16)}")
        else:
            print_text(f"at token {sample['offset']:,}:")
            for line in marked_lines(sample["runs"]):
                print_text(f"  {line}")
