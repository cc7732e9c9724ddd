"""Runs a job. Its documents depend on the records and the options alone."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from streamtok.corpus.files import splits_in
from streamtok.errors import name_some
from streamtok.formats.layout import Manifest
from streamtok.prepare.tokenizing.cluster import count_parts, run_on_ray
from streamtok.prepare.tokenizing.engines import MismatchError
from streamtok.prepare.tokenizing.inputs import SKIPPED_SUFFIX, Input
from streamtok.prepare.tokenizing.once import Outcome, Receipt, digest_of, once
from streamtok.prepare.tokenizing.options import Options
from streamtok.prepare.tokenizing.recipe import Recipe
from streamtok.prepare.tokenizing.share import ChangedError, write_share
from streamtok.prepare.tokenizing.sources import Given, Source, find_sources, first_records
from streamtok.prepare.tokenizing.tokenizers import load_tokenizer
from streamtok.prepare.writer.existing import summary
from streamtok.prepare.writer.folders import open_folder
from streamtok.prepare.writer.jobs import Job, Record, begin
from streamtok.progress import progress

_log = logging.getLogger("streamtok")

_NOT_SETTINGS = {"overwrite", "ray", "part", "skip_bad", "reference", "check_files"}
_NOT_SETTINGS |= {"chat_template", "dtype", "splits"}
"""Options that change no token, and those whose effect is a setting in their place."""
_FEW_TEXTS = (
    " val_fraction holds out whole texts, and with few it leaves one split empty. For one long "
    "text, pass per_line=True, or hold out its end with `corpus[-n:]`."
)


def run(
    source: Any,
    destination: str | os.PathLike[str],
    tokenizer: Any,
    options: Options,
    storage_options: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """Return the fields of the report."""
    folder = open_folder(destination, storage_options)
    sources, not_read = find_sources(source, options, storage_options)
    if not_read:
        _log.warning("Not reading %s.", name_some([*not_read]))
    recipe = Recipe(options, load_tokenizer(tokenizer))
    recipe = recipe.for_records(first_records(sources, recipe.reading))
    files = {s.file.url: recipe.split_name(s.split) for s in sources if isinstance(s, Input)}
    _tell_of_splits(files, options.name)
    splits = _splits(sources, recipe)
    # Taken before the work, so that a change while it goes on shows the next time.
    inputs = digest_of(sources, reads_streams=options.is_shared)
    if (options.ray or options.part) and not (inputs and all(each.can_slice for each in sources)):
        raise ValueError("ray= and part= take a Dataset, a list, or files with an ETag or a date.")
    settings = _settings(sources, recipe, splits, inputs)
    spelt_by_template = getattr(recipe.tokenizer.loaded, "special_tokens_map", None)
    identity = settings, inputs, options.skip_bad, options.reference, spelt_by_template
    receipt = Receipt(folder, options.name, inputs and _digest(identity))

    def work() -> Outcome:
        with begin(folder, splits, options.shard_tokens, options.overwrite, settings) as job:
            return _write(job, receipt, sources, recipe)

    outcome = once(work, receipt, options)
    outcome["skipped_lists"] = [*map(folder.url, outcome["skipped_lists"])]
    given = {"folder": folder.url(), "kind": recipe.kind, "files": files}
    return outcome | given | {"files_not_read": not_read}


def _write(job: Job, receipt: Receipt, sources: Sequence[Source], recipe: Recipe) -> Outcome:
    options, folder = recipe.options, job.folder
    records = _write_parts(job, sources, recipe)
    outcome = _summed([record["state"] for record in records])
    if len(records) < job.num_parts:
        return outcome | {"missing_parts": job.missing_parts()}
    why_empty = f"Records left out: {outcome['left_out'] or 'none'}."
    why_empty += _FEW_TEXTS if options.val_fraction else ""
    manifests = job.publish(records, partial(receipt.files, outcome), why_empty)
    ours = (options.name, options.name + SKIPPED_SUFFIX)
    for name in folder.files().keys() - outcome["skipped_lists"]:
        if name.endswith(SKIPPED_SUFFIX) and name.split(".part-")[0] in ours:
            folder.remove(name)
    return outcome | {"corpora": [*map(summary, manifests)]}


def _write_parts(job: Job, sources: Sequence[Source], recipe: Recipe) -> list[Record]:
    """Write this run's parts. Return every part's record if all are done, or else their own."""
    options, first, size = recipe.options, sources[0], sum(source.size for source in sources)
    is_read_once = isinstance(first, Given) and first.is_read_once

    def write(numbers: Sequence[int], fast: bool) -> list[Record]:
        write_one = partial(write_share, job, sources=sources, recipe=recipe, fast=fast)
        if options.ray:
            return run_on_ray(write_one, job, options.ray)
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
        records = write(numbers, fast=not options.reference and not is_read_once)
    except MismatchError as error:
        _log.warning("gigatoken is not used: %s. Starting again with tokenizers.", error)
        records = write(numbers, fast=False)
    # The records are gone if another part's process has published them in the meantime.
    if options.part and not job.missing_parts() and all(done := [*map(job.record, everything)]):
        records = done
    if len({record["state"]["engine"] for record in records}) > 1:
        _log.warning("Some parts could not use gigatoken. Doing the others again without it.")
        records = write(everything, fast=False)
    return records


def _tell_of_splits(files: dict[str, str], training_name: str) -> None:
    """Say what is held out before the work starts, while it is cheap to stop."""
    # Unless some file says `train`, the others may not be meant as splits, as in a manual.
    is_expected = any("train" in splits_in(url) for url in files)
    level = logging.INFO if is_expected else logging.WARNING
    for name in sorted({*files.values()} - {training_name}):
        urls = [url for url, split in files.items() if split == name]
        _log.log(level, "Keeping %s apart, as the split %s.", name_some(urls), name)


def _splits(sources: Sequence[Source], recipe: Recipe) -> list[Manifest]:
    options = recipe.options
    names = {recipe.split_name(source.split) for source in sources}
    if not options.one_split and len(names) < len({source.split or "train" for source in sources}):
        raise ValueError("Two splits would get one name. Change name= or val_name=.")
    if options.val_fraction and options.val_name in names:
        raise ValueError("Files with val data of their own need one_split=True or no val_fraction.")
    names |= {options.val_name} if options.val_fraction else set()
    ordered = sorted(names, key=lambda name: (name != options.name, name != options.val_name, name))
    return [*map(recipe.manifest, ordered)]


def _settings(
    sources: Sequence[Source], recipe: Recipe, splits: list[Manifest], inputs: str | None
) -> dict[str, Any]:
    """Return what makes two runs the same job. A lone part checks the text itself as it reads."""
    num_parts = count_parts(sources, recipe.options)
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


def _summed(states: list[dict[str, Any]]) -> Outcome:
    outcome = {key: sum(state[key] for state in states) for key in ("num_records", "num_quoting")}
    for key in ("left_out", "ignored"):
        outcome[key] = dict(sum((Counter(state[key]) for state in states), Counter[str]()))
    lists = [state["skipped_list"] for state in states if state["skipped_list"]]
    return outcome | {"skipped_lists": lists, "engine": states[0]["engine"]}
