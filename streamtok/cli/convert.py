"""`streamtok convert`: any corpus that opens, to the layout of `st.write`."""

import os
from typing import Annotated

from typer import Option

from streamtok.cli.options import CorpusOptions, Destination, Dtype, Sources
from streamtok.cli.output import Result, lines_of
from streamtok.formats.layout import DTYPES
from streamtok.prepare.tokenizing.report import summary
from streamtok.prepare.writer import DEFAULT_SHARD_TOKENS, write
from streamtok.prepare.writer.existing import read_manifest
from streamtok.prepare.writer.folders import open_folder
from streamtok.storage.files import split_url


def convert(
    sources: Sources,
    out: Destination,
    options: CorpusOptions,
    out_dtype: Annotated[Dtype | None, Option(help="By default, that of the source.")] = None,
    name: Annotated[
        str | None, Option(help="Starts the name of each file. By default --split, or train.")
    ] = None,
    shard_tokens: Annotated[int, Option(min=1, help="The most in one.")] = DEFAULT_SHARD_TOKENS,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a corpus so named.")] = False,
) -> Result:
    """Copy a corpus to .bin shards, with its documents and mask."""
    storage_options = options.given().get("storage_options")
    folder, name = open_folder(out, storage_options), name or options["split"] or "train"
    for source in sources:
        if _resolved(out).startswith(_resolved(source)):
            raise ValueError(
                f"{folder.url()} is the source or lies inside it, so the tokens would be replaced "
                "or else be there twice. Write to another folder."
            )
    corpus = options.open(sources)
    dtype = out_dtype or corpus.dtype.name
    write(
        out,
        corpus,
        dtype=dtype
        if dtype in DTYPES
        else {"int8": "uint8", "int16": "uint16"}.get(dtype, "int64"),
        shard_tokens=shard_tokens,
        name=name,
        overwrite=overwrite,
        storage_options=storage_options,
    )
    manifest = read_manifest(folder, name)
    report = {"folder": folder.url(), "corpora": [summary(manifest)] if manifest else []}
    return report, lines_of(report)


def _resolved(location: str) -> str:
    protocol, path = split_url(location)
    return f"{protocol}://{os.path.realpath(path) if protocol == 'file' else path.rstrip('/')}/"
