"""`st.tokenize` and its report. The machinery is imported when it is first called."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from numpy.typing import DTypeLike

from streamtok.corpus.files import Splits, checked_splits
from streamtok.errors import name_some
from streamtok.prepare.tokenizing.options import PARTS, Options, names_in, part_of, template_text
from streamtok.prepare.writer.writing import DEFAULT_SHARD_TOKENS

_log = logging.getLogger("streamtok")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What `st.tokenize` did. Until every part of a job is done, the counts are this part's."""

    folder: str
    kind: str
    """`text`, `conversations` or `pairs`."""
    corpora: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """The name, dtype and counts of each split. Empty while parts are missing."""
    num_records: int
    """How many were read, those left out included."""
    left_out: dict[str, int]
    """How many records were not stored, by reason."""
    ignored: dict[str, int] = dataclasses.field(default_factory=dict)
    """How many records were stored without some part, as `ignore=` allowed, by part."""
    num_quoting: int
    """How many records spell out a special token, which was encoded as characters."""
    skipped_lists: list[str]
    """The files that list bad records."""
    files: dict[str, str]
    """Each file that was read, with the split that it went to."""
    files_not_read: dict[str, str]
    """Files beside the data, each with the reason."""
    engine: str
    """`gigatoken`, `tokenizers` or `bytes`."""
    missing_parts: list[int] = dataclasses.field(default_factory=list)


def tokenize(
    source: str | os.PathLike[str] | Iterable[Any],
    folder: str | os.PathLike[str],
    *,
    tokenizer: Any,
    field: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    per_line: bool = False,
    format: str | None = None,
    encoding: str = "utf-8",
    skip_bad: bool = False,
    special_tokens: Literal["text", "parse"] = "text",
    train_on: Literal["assistant", "last", "all"] = "assistant",
    chat_template: str | os.PathLike[str] | None = None,
    ignore: str | Sequence[str] = (),
    eos_id: int | None = None,
    no_eos: bool = False,
    bos_id: int | None = None,
    no_bos: bool = False,
    dtype: DTypeLike | None = None,
    val_fraction: float = 0.0,
    name: str = "train",
    val_name: str = "val",
    splits: Splits | None = None,
    one_split: bool = False,
    check_files: bool = True,
    shard_tokens: int = DEFAULT_SHARD_TOKENS,
    overwrite: bool = False,
    reference: bool = False,
    ray: bool | str = False,
    part: str | tuple[int, int] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Report:
    """Store text, conversations or preference pairs as a corpus of a model's own ids.

    If it is interrupted, the same call continues it. If it is done and the input is the same, the
    call returns at once. Under torchrun one rank does the work while the others wait.

    Args:
        source: A file, folder, pattern or URL, or a list of them. Or records: a `datasets.Dataset`
            or `DatasetDict`, or any iterable of dicts. Other iterables than lists and tuples may
            also hold bare strings, as texts.
        folder: Where to write: a path or an fsspec URL.
        tokenizer: A name on the Hub, a model's folder, a `tokenizer.json`, a loaded tokenizer, or
            `"bytes"`.
        field: The field that holds the text, such as `"doc.text"`. Several are joined by a blank
            line. By default `text`, unless the columns are those of conversations or pairs.
        keep: Fields to store for each document, as `corpus.column(name)`.
        per_line: Make each line of a text file a document, not each file.
        format: `text`, `jsonl`, `csv`, `parquet` or `arrow`. By default, from each file's name.
        encoding: That of text, JSON and CSV files.
        skip_bad: List bad records in a file in `folder`, instead of stopping at the first.
        special_tokens: With `"text"`, a special token that a record spells out is encoded as
            characters. With `"parse"` it becomes that token.
        train_on: Which tokens of a conversation count: every assistant turn, the last, or all.
        chat_template: A Jinja template, as text or a file, to use instead of the tokenizer's.
        ignore: Parts of a conversation that may be lost: `system`, `content`, `reasoning`,
            `tool_calls`, `tool_results`, `tools`, `images` or `attachments`. Otherwise a record
            that would lose one is bad.
        eos_id: Ends each text, instead of the tokenizer's end token.
        no_eos: End texts with no token.
        bos_id: Starts each text, instead of what the tokenizer puts there.
        no_bos: Start texts with no token.
        dtype: By default, the smallest that holds every id.
        val_fraction: The share of training documents to hold out, chosen by their content.
        name: The name of the training split.
        val_name: The name of the validation split.
        splits: The files of each split, where their names leave it open, as in
            `{"test": "*_test.*"}`. An empty dict is the same as `one_split`.
        one_split: Put everything under `name`, even files that are named for other splits.
        check_files: Whether to refuse a folder or pattern that seems to lack a file, or to hold
            one that is not data. `False` takes it as a list of its files.
        shard_tokens: The most tokens in a shard.
        overwrite: Replace the splits of an earlier job, once the new ones are complete.
        reference: Use the tokenizers library alone, never gigatoken.
        ray: Spread the job over a Ray cluster: True, or its address.
        part: Do one share, such as `(0, 8)` or `"0/8"`. The corpus opens when all are done.
        storage_options: Passed to the fsspec filesystems.
    """
    given = dict(locals())
    from streamtok.prepare.tokenizing.job import run

    given |= {
        "field": names_in("field", field, commas=False),
        "keep": names_in("keep", keep, commas=True),
        "ignore": (*sorted(names_in("ignore", ignore, commas=True)),),
        "chat_template": template_text(chat_template),
        "splits": checked_splits(splits),
        "one_split": one_split or splits == {},
        "part": part_of(part),
    }
    options = Options(**{each.name: given[each.name] for each in dataclasses.fields(Options)})
    report = Report(**run(source, folder, tokenizer, options, storage_options))
    _warn_of_losses(report)
    return report


def _warn_of_losses(report: Report) -> None:
    def warn(count: int, what: str) -> None:
        _log.warning("%s of %s records %s.", f"{count:,}", f"{report.num_records:,}", what)

    for reason, count in report.left_out.items():
        warn(count, f"were left out ({reason})")
    for part, count in report.ignored.items():
        warn(count, f"were stored without {PARTS[part]}")
    if report.num_quoting:
        advice = 'If the text was formatted on purpose, pass special_tokens="parse"'
        warn(report.num_quoting, f"quote a special token, which was stored as characters. {advice}")
    if report.skipped_lists:
        _log.warning("The bad records are listed in %s.", name_some(report.skipped_lists))
