"""`streamtok convert` and `tokenize`: the commands that write a corpus."""

import os
from dataclasses import asdict
from itertools import pairwise
from typing import Annotated, Any, Literal

from typer import Argument, Option
from typer.core import TyperCommand

from streamtok.cli.options import FOR_FILES, CorpusOptions, Keywords, Sources, flags_for, option
from streamtok.cli.output import Result, table
from streamtok.errors import name_some
from streamtok.formats.layout import DTYPES
from streamtok.prepare.tokenizing import api
from streamtok.prepare.writer.existing import read_manifest, summary
from streamtok.prepare.writer.folders import open_folder
from streamtok.prepare.writer.writing import DEFAULT_SHARD_TOKENS, write
from streamtok.storage.files import split_url

Destination = Annotated[str, Option("--out", "-o", metavar="FOLDER", help="Where to write.")]


class CopyOptions(Keywords):
    __signature__ = flags_for(
        out_dtype=option(Literal[DTYPES], "By default, that of the source."),
        name=option(str, "Starts the name of each file. By default --split, or train."),
        shard_tokens=option(int, f"The most in one. By default {DEFAULT_SHARD_TOKENS}.", min=1),
        overwrite=option(bool, "Replace a corpus so named.", "--overwrite"),
    )


def convert(sources: Sources, out: Destination, read: CorpusOptions, copy: CopyOptions) -> Result:
    """Copy a corpus to .bin shards, with its documents and mask."""
    settings, storage_options = copy.given(), read.given().get("storage_options")
    settings["name"] = copy["name"] or read["split"] or "train"
    folder = open_folder(out, storage_options)
    for source in sources:
        if _resolved(out).startswith(_resolved(source)):
            raise ValueError(
                f"{folder.url()} is the source or lies inside it, so the tokens would be replaced "
                "or else be there twice. Write to another folder."
            )
    corpus = read.open(sources)
    if (dtype := settings.pop("out_dtype", corpus.dtype.name)) not in DTYPES:
        dtype = {"int8": "uint8", "int16": "uint16"}.get(dtype, "int64")
    write(out, corpus, dtype=dtype, storage_options=storage_options, **settings)
    manifest = read_manifest(folder, settings["name"])
    assert manifest is not None
    lines = [f"Written to {folder.url()}:", *table(corpora := [summary(manifest)])]
    return {"folder": folder.url(), "corpora": corpora}, lines


def _resolved(location: str) -> str:
    protocol, path = split_url(location)
    return f"{protocol}://{os.path.realpath(path) if protocol == 'file' else path.rstrip('/')}/"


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
        given = []
        for word, after in pairwise([*args, ""]):
            is_address = after in ("auto", "local") or after.rpartition(":")[2].isdigit()
            given.append("--ray=" if word == "--ray" and not is_address else word)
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
    if (keywords := options.given()).get("ray") == "":
        keywords["ray"] = True
    report = api.tokenize(sources, out, tokenizer=tokenizer, **keywords)
    if not report.corpora:
        missing = name_some([*map(str, report.missing_parts)], 20) or "the last to end"
        lines = [f"This part is done. The corpus opens once these are too: {missing}."]
        return asdict(report), lines
    lines = [f"Written to {report.folder}:", *table(report.corpora)]
    for corpus in report.corpora:
        if urls := [url for url, split in report.files.items() if split == corpus["name"]]:
            lines.append(f"{corpus['name']} is from {name_some(urls)}.")
    return asdict(report), lines
