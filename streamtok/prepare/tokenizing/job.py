"""A tokenizing job. Its documents depend on the records and the options, and on nothing else."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from streamtok.corpus.files import splits_in
from streamtok.errors import DataError, name_some
from streamtok.formats.layout import Manifest
from streamtok.prepare.tokenizing import cluster
from streamtok.prepare.tokenizing.digests import digest_of
from streamtok.prepare.tokenizing.engines import MismatchError
from streamtok.prepare.tokenizing.inputs import SKIPPED_SUFFIX, Input
from streamtok.prepare.tokenizing.once import Outcome, Receipt, once
from streamtok.prepare.tokenizing.options import PARTS, Options
from streamtok.prepare.tokenizing.recipe import Recipe
from streamtok.prepare.tokenizing.report import Report, summary
from streamtok.prepare.tokenizing.share import ChangedError, write_share
from streamtok.prepare.tokenizing.sources import Given, Source, find_sources, peek, size_of
from streamtok.prepare.tokenizing.tokenizers import load_tokenizer
from streamtok.prepare.writer.folders import open_folder
from streamtok.prepare.writer.jobs import EmptySplitError, Job, begin
from streamtok.progress import progress

_log = logging.getLogger("streamtok")

_NOT_SETTINGS = {"overwrite", "ray", "part", "skip_bad", "reference", "check_files"}
_NOT_SETTINGS |= {"chat_template", "dtype", "splits"}
"""Options that change no token, and those whose effect is a setting in their place."""


def run(
    source: Any,
    destination: str | os.PathLike[str],
    tokenizer: Any,
    options: Options,
    storage_options: Mapping[str, Any] | None,
) -> Report:
    folder = open_folder(destination, storage_options)
    sources, not_read = find_sources(source, options, storage_options)
    if not_read:
        _log.warning("Not reading %s.", name_some([*not_read]))
    recipe = Recipe(options, load_tokenizer(tokenizer), _read_template(options.chat_template))
    sources, head = peek(sources, recipe.reading)
    recipe = recipe.for_records(head)
    files = {s.file.url: recipe.split_name(s.split) for s in sources if isinstance(s, Input)}
    _tell_of_splits(files, options.name)
    splits = [*map(recipe.manifest, _split_names(sources, recipe))]
    is_shared = os.environ.get("WORLD_SIZE", "1") not in ("", "1") and not options.part
    # Taken before the work, so that a change while it goes on shows the next time. Only its
    # records can tell a rank whether what another has stored is what it was given.
    inputs = digest_of(sources, reads_streams=is_shared)
    can_slice = all(isinstance(source, Input) or source.can_slice for source in sources)
    if (options.ray or options.part) and not (inputs and can_slice):
        raise ValueError(
            "Only a Dataset, a list, or files whose store would show a change to them can be "
            "shared out with ray= or part=."
        )
    settings = _settings(sources, recipe, splits, inputs)
    spelt_by_template = getattr(recipe.tokenizer.loaded, "special_tokens_map", None)
    identity = settings, inputs, options.skip_bad, options.reference, spelt_by_template
    receipt = Receipt(folder, options.name, inputs and _digest(identity))
    manifests, states, missing_parts = once(
        partial(_write, receipt, sources, recipe, splits, settings),
        receipt,
        overwrite=options.overwrite,
        is_shared=is_shared,
    )
    report = Report(
        folder=folder.url(),
        kind=str(recipe.kind),
        corpora=[*map(summary, manifests)],
        num_records=sum(state["num_records"] for state in states),
        left_out=_summed(states, "left_out"),
        ignored=_summed(states, "ignored"),
        num_quoting=sum(state["num_quoting"] for state in states),
        skipped_lists=[folder.url(s["skipped_list"]) for s in states if s["skipped_list"]],
        files=files,
        files_not_read=not_read,
        engine=states[0]["engine"],
        missing_parts=missing_parts,
    )
    _warn_of_losses(report)
    return report


def _write(
    receipt: Receipt,
    sources: Sequence[Source],
    recipe: Recipe,
    splits: list[Manifest],
    settings: dict[str, Any],
) -> Outcome:
    options, folder = recipe.options, receipt.folder
    with begin(
        folder,
        splits,
        shard_tokens=options.shard_tokens,
        overwrite=options.overwrite,
        settings=settings,
        num_parts=settings["parts"],
    ) as job:
        states = _write_parts(job, sources, recipe)
        try:
            is_whole = len(states) == job.num_parts
            manifests = job.publish(partial(receipt.files, states)) if is_whole else []
        except EmptySplitError as error:
            raise _nothing_to_write(error.names, states, options) from None
        if not manifests:
            return Outcome([], states, job.missing_parts())
    ours = (options.name, options.name + SKIPPED_SUFFIX)
    for name in folder.files().keys() - {state["skipped_list"] for state in states}:
        if name.endswith(SKIPPED_SUFFIX) and name.split(".part-")[0] in ours:
            folder.remove(name)
    return Outcome(manifests, states, [])


def _write_parts(job: Job, sources: Sequence[Source], recipe: Recipe) -> list[dict[str, Any]]:
    """Write this run's parts. Return every part's state if all are done, or else their own."""
    options, first, size = recipe.options, sources[0], sum(map(size_of, sources))
    is_read_once = isinstance(first, Given) and isinstance(first.records, Iterator)

    def write(numbers: Sequence[int], fast: bool) -> list[dict[str, Any]]:
        write_one = partial(write_share, job, sources=sources, recipe=recipe, fast=fast)
        if options.ray:
            return cluster.run_parts(write_one, job, options.ray)
        with progress("Tokenizing", size * len(numbers) / job.num_parts or None) as advance:
            try:
                again = options.overwrite and is_read_once
                return [write_one(number, again=again, advance=advance) for number in numbers]
            except ChangedError:
                if not options.overwrite:
                    raise
            return [write_one(number, again=True, advance=advance) for number in numbers]

    everything = range(job.num_parts)
    numbers = [options.part[0]] if options.part else everything
    try:
        # If gigatoken went wrong, records that can be read only once could not be done again.
        states = write(numbers, fast=not options.reference and not is_read_once)
    except MismatchError as error:
        _log.warning("gigatoken is not used: %s. Starting again with tokenizers.", error)
        states = write(numbers, fast=False)
    # The records are gone if another part's process has published them in the meantime.
    if options.part and not job.missing_parts() and all(records := [*map(job.record, everything)]):
        states = [record["state"] for record in records]
    if len({state["engine"] for state in states}) > 1:
        _log.warning("Some parts could not use gigatoken. Doing the others again without it.")
        states = write(everything, fast=False)
    return states


def _tell_of_splits(files: dict[str, str], training_name: str) -> None:
    """Say what is held out before the work starts, while it is cheap to stop."""
    # Unless some file says `train`, the others may not be meant as splits, as in a manual.
    is_expected = any("train" in splits_in(url) for url in files)
    level = logging.INFO if is_expected else logging.WARNING
    for name in sorted({*files.values()} - {training_name}):
        urls = [url for url, split in files.items() if split == name]
        _log.log(level, "Keeping %s apart, as the split %s.", name_some(urls), name)


def _read_template(given: str | os.PathLike[str] | None) -> str | None:
    if given is None or (isinstance(given, str) and ("{{" in given or "{%" in given)):
        return given
    try:
        return Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"chat_template must be Jinja, or a file of it: {error}.") from None


def _split_names(sources: Sequence[Source], recipe: Recipe) -> list[str]:
    options = recipe.options
    names = {recipe.split_name(source.split) for source in sources}
    if not options.one_split and len(names) < len({source.split or "train" for source in sources}):
        raise ValueError(
            "name= or val_name= is also the name of another split among the files. Change it, "
            "or join them all with one_split=True."
        )
    if options.val_fraction and options.val_name in names:
        raise ValueError(
            "The files have a validation split of their own. Leave out val_fraction, or join "
            "all the files first with one_split=True."
        )
    names |= {options.val_name} if options.val_fraction else set()
    return sorted(names, key=lambda name: (name != options.name, name != options.val_name, name))


def _settings(
    sources: Sequence[Source], recipe: Recipe, splits: list[Manifest], inputs: str | None
) -> dict[str, Any]:
    """Return what makes two runs the same job. A lone part checks the text itself as it reads."""
    num_parts = cluster.count_parts(sources, recipe.options)
    files = [(s.file.url, s.format, s.split) for s in sources if isinstance(s, Input)]
    options = {k: v for k, v in asdict(recipe.options).items() if k not in _NOT_SETTINGS}
    template = recipe.kind != "text" and recipe.chat_template
    return options | {
        "eos_id": recipe.eos_id,
        "bos_id": recipe.edges[0],
        "parts": num_parts,
        "tokenizer": recipe.tokenizer.sha256[:16],
        "input files": _digest([files, num_parts > 1 and inputs]),
        "dtype, template or edges": _digest([splits, recipe.edges, template]),
    }


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _summed(states: list[dict[str, Any]], key: str) -> dict[str, int]:
    return dict(sum((Counter(state[key]) for state in states), Counter[str]()))


def _nothing_to_write(
    empty: list[str], states: list[dict[str, Any]], options: Options
) -> DataError:
    message = f"The input holds nothing to store or learn for {name_some(empty)}."
    if left_out := _summed(states, "left_out"):
        message += f" Records left out: {left_out}."
    if options.val_fraction:
        message += (
            " val_fraction holds out whole texts, and with few it leaves one split empty. For one "
            "long text, pass per_line=True, or hold out its end with `corpus[-n:]`."
        )
    return DataError(message)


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
