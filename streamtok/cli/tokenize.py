"""`streamtok tokenize`: text to shards."""

from dataclasses import replace
from enum import StrEnum
from typing import Annotated

import numpy as np
from typer import Argument, Option

from streamtok.cli.options import (
    AsJson,
    Destination,
    Dtype,
    Name,
    Overwrite,
    ShardTokens,
    StorageOptions,
    parse_storage_options,
)
from streamtok.cli.output import print_written
from streamtok.errors import name_some
from streamtok.limits import MAX_TOKENS, checked_int
from streamtok.tokenizing import job
from streamtok.tokenizing.sources import find_inputs
from streamtok.tokenizing.tokenizers import Tokenizer, load_tokenizer
from streamtok.writer import DEFAULT_SHARD_TOKENS
from streamtok.writer.folders import open_folder


class TextFormat(StrEnum):
    text = "text"
    jsonl = "jsonl"
    parquet = "parquet"


def tokenize(
    sources: Annotated[
        list[str],
        Argument(help="Text, JSON Lines or Parquet: files, folders or URLs."),
    ],
    out: Destination,
    tokenizer: Annotated[str, Option(help="A Hugging Face name or path, or bytes.")],
    field: Annotated[str, Option(help="The JSON field or Parquet column with the text.")] = "text",
    per_line: Annotated[
        bool, Option("--per-line", help="Make each line of a text file a document, not each file.")
    ] = False,
    format: Annotated[TextFormat | None, Option(help="By default, from each file's name.")] = None,
    eos_id: Annotated[
        int | None, Option(min=0, help="Ends each document. By default, the tokenizer's.")
    ] = None,
    no_eos: Annotated[bool, Option("--no-eos", help="Append no end token.")] = False,
    bos_id: Annotated[int | None, Option(min=0, help="Starts each document.")] = None,
    dtype: Annotated[Dtype | None, Option(help="By default, the smallest that fits.")] = None,
    val_fraction: Annotated[float, Option(help="The share of documents to hold out.")] = 0.0,
    name: Name = "train",
    val_name: Annotated[str, Option(help="The same, for the documents held out.")] = "val",
    shard_tokens: ShardTokens = DEFAULT_SHARD_TOKENS,
    overwrite: Overwrite = False,
    storage_options: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Tokenize text on all cores. Run it again to continue if it was interrupted."""
    if not 0 <= val_fraction < 1:
        raise ValueError(f"--val-fraction must be from 0 to below 1, not {val_fraction}.")
    if val_fraction and name == val_name:
        raise ValueError("--name and --val-name must differ.")
    if no_eos and eos_id is not None:
        raise ValueError("Pass --eos-id or --no-eos, not both.")
    stores = parse_storage_options(storage_options)
    folder = open_folder(out, stores)
    inputs = find_inputs(sources, format and format.value, stores)
    encoder = load_tokenizer(tokenizer)
    if eos_id is None and not no_eos:
        eos_id = _default_eos_id(encoder)
    # Separators may be ids that the user has added beyond the tokenizer's own.
    highest_id = max(encoder.vocab_size - 1, eos_id or 0, bos_id or 0)
    settings = job.Settings(
        dtype=_fitting_dtype(dtype, highest_id),
        shard_tokens=checked_int("--shard-tokens", shard_tokens, 1, MAX_TOKENS),
        eos_id=eos_id,
        bos_id=bos_id,
        field=field,
        per_line=per_line,
        name=name,
        val_name=val_name,
        val_fraction=val_fraction,
    )
    encoder = replace(encoder, vocab_size=highest_id + 1)
    print_written(folder.url(), job.tokenize(inputs, folder, encoder, settings, overwrite), as_json)


def _default_eos_id(tokenizer: Tokenizer) -> int | None:
    if tokenizer.eos_id is None and tokenizer.name != "bytes":
        special = [f"{id} ({token})" for id, token in tokenizer.special_tokens.items()]
        raise ValueError(
            f"{tokenizer.name!r} does not say which token ends a document. Pass --eos-id or "
            f"--no-eos. Its special tokens are: {name_some(special, 8) or 'none'}."
        )
    return tokenizer.eos_id


def _fitting_dtype(given: Dtype | None, highest_id: int) -> str:
    for dtype in [given] if given else [Dtype.uint8, Dtype.uint16, Dtype.uint32]:
        if highest_id <= np.iinfo(dtype.value).max:
            return dtype.value
    raise ValueError(f"Ids go up to {highest_id:,}, which {dtype} cannot hold. Change --dtype.")
