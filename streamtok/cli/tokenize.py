"""`streamtok tokenize`: text and conversations to shards."""

from dataclasses import asdict
from itertools import pairwise
from typing import Annotated, Any, Literal

from typer import Argument, Option
from typer.core import TyperCommand

from streamtok.cli.options import FOR_FILES, Destination, Keywords, flags_for, option
from streamtok.cli.output import Result, lines_of
from streamtok.errors import name_some
from streamtok.prepare.tokenizing import api


class TokenizeOptions(Keywords):
    __signature__ = flags_for(
        api.tokenize,
        without=["tokenizer"],
        field=option(list[str], "The text's field, such as doc.text. Repeat it to join."),
        keep=option(list[str], "Fields to store with each document, such as id,score."),
        format=Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"] | None,
        chat_template=str | None,
        ignore=option(list[str], "Parts of a conversation that may be lost, such as reasoning."),
        ray=option(str, "Spread the job over a Ray cluster.", metavar="[ADDRESS]"),
        part=option(str, "Do share I of N, counted from 0.", metavar="I/N"),
        **FOR_FILES,
    )


class TokenizeCommand(TyperCommand):
    """Lets `--ray` stand without an address, which typer has no way to declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        def is_address(word: str) -> bool:
            return word in ("auto", "local") or word.rpartition(":")[2].isdigit()

        pairs = pairwise([*args, ""])
        given = [
            "--ray=" if one == "--ray" and not is_address(after) else one for one, after in pairs
        ]
        return super().parse_args(ctx, given)


def tokenize(
    sources: Annotated[
        list[str], Argument(help="Text, JSON, CSV, Parquet or Arrow: files, folders or URLs.")
    ],
    out: Destination,
    tokenizer: Annotated[str, Option(help="A Hugging Face name or path, or bytes.")],
    options: TokenizeOptions,
) -> Result:
    """Tokenize text, conversations or pairs. Run it again to continue if it was interrupted."""
    keywords: dict[str, Any] = options.given() | {
        "ray": options["ray"] or options["ray"] is not None
    }
    report = api.tokenize(sources, out, tokenizer=tokenizer, **keywords)
    lines = [*lines_of({"folder": report.folder, "corpora": report.corpora})]
    for corpus in report.corpora:
        urls = [url for url, split in report.files.items() if split == corpus["name"]]
        lines += [f"{corpus['name']} is from {name_some(urls)}."] if urls else []
    if not report.corpora:
        missing = name_some([*map(str, report.missing_parts)], 20) or "the last to end"
        lines += [f"This part is done. The corpus opens once these are too: {missing}."]
    return asdict(report), lines
