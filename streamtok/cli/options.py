"""Arguments and options that several commands share."""

import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, Option

from streamtok.corpus import Corpus, open_corpus
from streamtok.storage.files import DEFAULT_PATIENCE_S


class Dtype(StrEnum):
    uint8 = "uint8"
    uint16 = "uint16"
    uint32 = "uint32"
    int32 = "int32"
    int64 = "int64"


Sources = Annotated[list[str], Argument(help="Files, folders, quoted patterns or URLs.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
TokenizerName = Annotated[
    str | None,
    Option("--tokenizer", help="Decode with this: a Hugging Face name or path, or bytes."),
]
StorageOptions = Annotated[
    str | None, Option(metavar="JSON", help="""For fsspec, such as '{"anon": true}'.""")
]
Destination = Annotated[
    str, Option("--out", "-o", metavar="FOLDER", help="The folder or URL to write to.")
]
Name = Annotated[str, Option(help="Starts the name of each file written.")]
ShardTokens = Annotated[int, Option(min=1, help="The most tokens in a shard.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace a corpus of that name, once the new one is whole.")
]
SplitPatterns = Annotated[
    list[str] | None,
    Option(metavar="NAME=PATTERN", help="A split's files, such as 'test=*_test.*'. Repeatable."),
]
OneSplit = Annotated[
    bool, Option("--one-split", help="Hold nothing out, whatever the files are named.")
]
CheckFiles = Annotated[
    bool, Option(help="Refuse a folder that seems to lack a file, or to hold a stray one.")
]


@dataclass(frozen=True)
class CorpusOptions:
    """The arguments of `open_corpus`. A command that takes one gets each field as an option."""

    dtype: Annotated[Dtype | None, Option(help="For files that do not record it.")] = None
    split: Annotated[str | None, Option(help="Take only the files of this split.")] = None
    splits: SplitPatterns = None
    one_split: OneSplit = False
    eos_id: Annotated[int | None, Option(help="The id that ends a document.")] = None
    bos_id: Annotated[int | None, Option(help="The id that starts a document.")] = None
    stored_pad_id: Annotated[
        int | None, Option(help="The id that fills out stored rows of one length.")
    ] = None
    vocab_size: Annotated[int | None, Option(help="Any id outside it is an error.")] = None
    column: Annotated[str | None, Option(help="The column of a table that holds tokens.")] = None
    mask: Annotated[
        list[str] | None,
        Option(help="The column with the loss mask. With several, a token must count in all."),
    ] = None
    no_mask: Annotated[bool, Option("--no-mask", help="Ignore any stored mask.")] = False
    document_index: Annotated[
        bool, Option(help="Take documents from the files. Turn off if rows are packed windows.")
    ] = True
    documents_from: Annotated[
        str | None, Option(help="The column with document boundaries, or 'rows' for one a row.")
    ] = None
    check_dtype: Annotated[
        bool, Option(help="Refuse raw files that look wider or narrower than --dtype.")
    ] = True
    check_files: CheckFiles = True
    check_tokenizer: Annotated[
        bool, Option(help="Refuse files whose recorded tokenizers give ids different meanings.")
    ] = True
    cache_dir: Annotated[str | None, Option(help="For boundaries and decoded copies.")] = None
    patience_s: Annotated[float, Option(help="How long to retry a remote read.")] = (
        DEFAULT_PATIENCE_S
    )
    storage_options: StorageOptions = None

    def open(self, sources: str | list[str]) -> Corpus:
        if self.no_mask and self.mask:
            raise ValueError("Pass --mask or --no-mask, not both.")
        return open_corpus(
            sources,
            dtype=self.dtype and self.dtype.value,
            split=self.split,
            splits=parse_splits(self.splits, self.one_split),
            eos_id=self.eos_id,
            bos_id=self.bos_id,
            pad_id=self.stored_pad_id,
            vocab_size=self.vocab_size,
            column=self.column,
            mask=False if self.no_mask else self.mask or None,
            document_index=self.document_index and (self.documents_from or True),
            storage_options=parse_storage_options(self.storage_options),
            cache_dir=self.cache_dir,
            patience_s=self.patience_s,
            check_dtype=self.check_dtype,
            check_files=self.check_files,
            check_tokenizer=self.check_tokenizer,
        )


def parse_splits(given: list[str] | None, one_split: bool) -> dict[str, list[str]] | None:
    if given and one_split:
        raise ValueError("Pass --splits or --one-split, not both.")
    splits: dict[str, list[str]] = {}
    for text in given or ():
        name, _, pattern = text.partition("=")
        if not name or not pattern:
            raise ValueError(f"--splits takes NAME=PATTERN, such as 'test=*_test.*', not {text!r}.")
        splits.setdefault(name, []).append(pattern)
    return splits if given or one_split else None


def parse_storage_options(text: str | None) -> dict[str, Any]:
    try:
        options = json.loads(text or "{}")
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):  # Not quoted, as it may hold a secret.
        raise ValueError("""--storage-options must be a JSON object, such as '{"anon": true}'.""")
    return options
