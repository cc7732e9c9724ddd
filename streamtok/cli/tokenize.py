"""`streamtok tokenize`: text and conversations to shards."""

from dataclasses import asdict
from itertools import pairwise
from typing import Annotated, Any, Literal

from typer import Argument, Option
from typer.core import TyperCommand

from streamtok.cli.options import (
    AsJson,
    CheckFiles,
    Destination,
    Dtype,
    Name,
    OneSplit,
    Overwrite,
    ShardTokens,
    SplitPatterns,
    StorageOptions,
    parse_splits,
    parse_storage_options,
)
from streamtok.cli.output import print_corpora, print_json, print_text
from streamtok.errors import name_some
from streamtok.tokenizing import api
from streamtok.writer import DEFAULT_SHARD_TOKENS

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"]
SpecialTokens = Literal["text", "parse"]
TrainOn = Literal["assistant", "last", "all"]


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
    field: Annotated[
        list[str] | None,
        Option(help="The field with the text, such as doc.text. Repeat it to join several."),
    ] = None,
    keep: Annotated[
        list[str] | None, Option(help="Fields to store with each document, such as id,score.")
    ] = None,
    per_line: Annotated[
        bool, Option("--per-line", help="Make each line of a text file a document, not each file.")
    ] = False,
    format: Annotated[Format | None, Option(help="By default, from each file's name.")] = None,
    encoding: Annotated[str, Option(help="That of text, JSON and CSV files.")] = "utf-8",
    skip_bad: Annotated[
        bool, Option("--skip-bad", help="List bad records in a file instead of stopping.")
    ] = False,
    special_tokens: Annotated[
        SpecialTokens, Option(help="Whether one that a record spells out stays text.")
    ] = "text",
    train_on: Annotated[
        TrainOn, Option(help="What counts in a conversation: all answers, the last, or everything.")
    ] = "assistant",
    chat_template: Annotated[
        str | None, Option(metavar="FILE", help="Jinja to use instead of the tokenizer's.")
    ] = None,
    eos_id: Annotated[
        int | None, Option(min=0, help="Ends each text. By default, the tokenizer's.")
    ] = None,
    no_eos: Annotated[bool, Option("--no-eos", help="End texts with no token.")] = False,
    bos_id: Annotated[
        int | None, Option(min=0, help="Starts each text. By default, as the tokenizer does.")
    ] = None,
    no_bos: Annotated[bool, Option("--no-bos", help="Start texts with no token.")] = False,
    dtype: Annotated[Dtype | None, Option(help="By default, the smallest that fits.")] = None,
    val_fraction: Annotated[float, Option(help="The share of documents to hold out.")] = 0.0,
    name: Name = "train",
    val_name: Annotated[str, Option(help="The same, for the validation split.")] = "val",
    splits: SplitPatterns = None,
    one_split: OneSplit = False,
    check_files: CheckFiles = True,
    shard_tokens: ShardTokens = DEFAULT_SHARD_TOKENS,
    overwrite: Overwrite = False,
    reference: Annotated[
        bool, Option("--reference", help="Use the tokenizers library alone, never gigatoken.")
    ] = False,
    ray: Annotated[
        str | None, Option(metavar="[ADDRESS]", help="Spread the job over a Ray cluster.")
    ] = None,
    part: Annotated[
        str | None, Option(metavar="I/N", help="Do share I of N, counted from 0.")
    ] = None,
    storage_options: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Tokenize text, conversations or pairs. Run it again to continue if it was interrupted."""
    report = api.tokenize(
        sources,
        out,
        tokenizer=tokenizer,
        field=field or (),
        keep=keep or (),
        per_line=per_line,
        format=format,
        encoding=encoding,
        skip_bad=skip_bad,
        special_tokens=special_tokens,
        train_on=train_on,
        chat_template=chat_template,
        eos_id=eos_id,
        no_eos=no_eos,
        bos_id=bos_id,
        no_bos=no_bos,
        dtype=dtype and dtype.value,
        val_fraction=val_fraction,
        name=name,
        val_name=val_name,
        splits=parse_splits(splits, one_split),
        check_files=check_files,
        shard_tokens=shard_tokens,
        overwrite=overwrite,
        reference=reference,
        ray=ray is not None and (ray or True),
        part=part,
        storage_options=parse_storage_options(storage_options),
    )
    if as_json:
        print_json(asdict(report))
    elif report.corpora:
        print_corpora(report.folder, report.corpora)
        for corpus in report.corpora:
            if urls := [url for url, split in report.files.items() if split == corpus["name"]]:
                print_text(f"{corpus['name']} is from {name_some(urls)}.")
    elif report.missing_parts:
        missing = name_some([*map(str, report.missing_parts)], 20)
        print_text(f"Part {part} is done. The corpus opens once these are too: {missing}.")
    else:
        print_text(f"Part {part} is done. Another part, which ended last, completes the corpus.")
