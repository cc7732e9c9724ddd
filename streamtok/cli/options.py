"""Arguments and options that several commands share. Most are the library's own keywords."""

import inspect
import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Annotated, Any, Literal, get_origin

from typer import Argument, Option

from streamtok.cli.output import Result
from streamtok.corpus import Corpus, open_corpus
from streamtok.corpus.files import SeveralSplitsError
from streamtok.formats.layout import DTYPES

Sources = Annotated[list[str], Argument(help="Files, folders, quoted patterns or URLs.")]
TokenizerName = Annotated[str | None, Option(help="To decode: a Hugging Face tokenizer, or bytes.")]


def option(kind: Any, help: str, *flags: str, **settings: Any) -> Any:
    return Annotated[kind, Option(*flags, help=help, **settings)]


def flags_for(
    function: Callable[..., Any] = lambda: None, without: Collection[str] = (), **changed: Any
) -> inspect.Signature:
    """Make an option of each keyword of `function`, with its default and its first sentence.

    `changed` gives a keyword another type, or adds a whole `option`, which defaults to None.
    """
    keywords = inspect.signature(function).parameters
    kinds = {name: p.annotation for name, p in keywords.items() if p.kind == p.KEYWORD_ONLY}
    helps = dict(re.findall(r"(?ms)^ +(\w+): (.*?\.)(?=\s|$)", function.__doc__ or ""))
    parameters = []
    for name, kind in (kinds | changed).items():
        default = None
        if get_origin(kind) is not Annotated:
            default = keywords[name].default
            # A switch that is off needs no second flag to turn it off.
            flags = [flag_of(name)] if default is False else []
            kind = option(kind, " ".join(helps.get(name, "").replace("`", "").split()), *flags)
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(name, keyword, default=default, annotation=kind))
    return inspect.Signature([each for each in parameters if each.name not in without])


def flag_of(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


FOR_FILES: dict[str, Any] = {
    "dtype": Literal[DTYPES] | None,
    "splits": option(list[str], "A split's files, as in 'test=*_test.*'.", metavar="NAME=PATTERN"),
    "one_split": option(bool, "Hold nothing out, whatever the files are named.", "--one-split"),
    "storage_options": option(str, """For fsspec, such as '{"anon": true}'.""", metavar="JSON"),
}


class Keywords(dict[str, Any]):
    """A command that takes one gets an option for each parameter of its `__signature__`."""

    def given(self) -> dict[str, Any]:
        """Return the options that differ from their defaults, as the library takes them."""
        defaults = inspect.signature(type(self)).parameters
        given = {name: value for name, value in self.items() if value != defaults[name].default}
        if "splits" in given:
            given["splits"] = _parse_splits(given["splits"])
        if "storage_options" in given:
            given["storage_options"] = _parse_storage_options(given["storage_options"])
        if given.pop("one_split", False) and given.setdefault("splits", {}):
            raise ValueError("Pass --splits or --one-split, not both.")
        return given


class CorpusOptions(Keywords):
    __signature__ = flags_for(
        open_corpus,
        # No command has later epochs to keep bytes for, and two have a --pad-id for their rows.
        without=("keep_bytes", "pad_id"),
        stored_pad_id=option(int, "The id that fills out stored rows of one length."),
        mask=option(list[str], "The column with the loss mask. Repeat it to need several."),
        no_mask=option(bool, "Ignore any stored mask.", "--no-mask"),
        document_index=bool,
        documents_from=option(str, "The column with boundaries, or 'rows' for one a row."),
        cache_dir=str | None,
        **FOR_FILES,
    )

    def open(self, sources: list[str], **changed: Any) -> Corpus:
        return open_corpus(sources, **self.keywords(**changed))

    def keywords(self, **changed: Any) -> dict[str, Any]:
        given = self.given() | changed
        if given.pop("no_mask", False) and given.setdefault("mask", False):
            raise ValueError("Pass --mask or --no-mask, not both.")
        column = given.pop("documents_from", True)
        given["document_index"] = self["document_index"] and column
        given["pad_id"] = given.pop("stored_pad_id", None)
        return given

    def for_each_split(self, sources: list[str], work: Callable[[str | None], Result]) -> Result:
        """Return one result, or under "splits" one for each split of a folder that has several."""
        try:
            return work(self["split"])
        except SeveralSplitsError as error:
            if self["split"] or len(sources) > 1:
                raise
            reports, lines = {}, []
            for split in error.splits:
                reports[split], more = work(split)
                lines += ["", f"The split {split}:", *more]
            return {"splits": reports}, lines[1:]


def _parse_splits(given: list[str]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for text in given:
        name, _, pattern = text.partition("=")
        if not name or not pattern:
            raise ValueError(f"--splits takes NAME=PATTERN, such as 'test=*_test.*', not {text!r}.")
        splits.setdefault(name, []).append(pattern)
    return splits


def _parse_storage_options(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):  # Not quoted, as it may hold a secret.
        if isinstance(options := json.loads(text or "{}"), dict):
            return options
    raise ValueError("""--storage-options must be a JSON object, such as '{"anon": true}'.""")
