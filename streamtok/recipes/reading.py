"""Reads a recipe, and finds every mistake that takes no data to find. It runs no code."""

import difflib
import glob
import os
import re
from collections.abc import Collection
from functools import cache
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError

from streamtok.errors import name_some, printable
from streamtok.recipes.schema import Phase, Recipe, RowOptions, Source
from streamtok.storage.files import split_url
from streamtok.storage.secrets import kept_options, kept_path

_SECTIONS = {"sources": Source, "phases": Phase, "row_options": RowOptions}
_MOST_MISTAKES = 5
_MOST_CHARACTERS = 20_000_000


def read_recipe(path: str | os.PathLike[str], later: tuple[Path, ...] = ()) -> Recipe:
    """Read a recipe and those before it. `later` are the files that come after this one."""
    file = Path(path).expanduser()
    try:
        recipe = Recipe.model_validate(yaml.load(file.read_bytes(), _Loader) or {})
    except (OSError, yaml.YAMLError, ValidationError, RecursionError) as error:
        # Not chained, as those errors quote the file, which may hold a secret by mistake.
        raise ValueError(printable(f"{file}: {_described(error)}")) from None
    recipe._file = file
    with recipe.at("after"):
        if file in later:
            raise ValueError("It would come after itself.")
        if recipe.after:
            recipe._earlier = read_recipe(_beside(file, recipe.after), (*later, file))
    for name, source in recipe.sources.items():
        with recipe.at(f"sources.{name}"):
            _refuse_secrets(source)
            source.path = [_beside(file, path) for path in source.path]
            source.val = source.val and [_beside(file, path) for path in source.val]
            if source.cache_dir:
                source.cache_dir = _beside(file, source.cache_dir)
            recipe.sources[name] = _continued(recipe._earlier, name, source)
    _check_blend(recipe)
    with recipe.at("skip"):
        if not all(recipe.skipped_steps):
            raise ValueError("A range stops before its second step. For step 7, write [7, 8].")
    return recipe


def _continued(earlier: Recipe | None, name: str, source: Source) -> Source:
    """Add the options and filters of the earlier source that has the same name and path."""
    if earlier is None:
        return source
    if (old := earlier.sources.get(name)) is None or old.path != source.path:
        return _continued(earlier._earlier, name, source)
    options = {"split": "train"} | old.options
    if changed := [key for key, value in source.options.items() if options.get(key) != value]:
        raise ValueError(f"It goes on from {earlier._file}, which has another {changed[0]}.")
    where = old.where + [test for test in source.where if test not in old.where]
    val = old.val if source.val is None else source.val
    return old.model_copy(update={"where": where, "mute": source.mute, "val": val})


class _Loader(yaml.SafeLoader):
    """Leaves a word as text until the schema says what it is, so `no` and `010` can be names."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_document(self, node: yaml.Node) -> Any:
        @cache
        def size_of(node: yaml.Node) -> int:
            inner = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            return 1 + (len(inner) if isinstance(inner, str) else sum(map(size_of, inner)))

        # A few lines of aliases to aliases can stand for more than any memory holds.
        if size_of(node) > _MOST_CHARACTERS:
            raise yaml.YAMLError(f"with its aliases, it has over {_MOST_CHARACTERS:,} characters")
        return super().construct_document(node)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, names = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in names:
                    problem = f"the key {key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                names.add(key.value)
                key.tag = self.DEFAULT_SCALAR_TAG
        return node


for _tag, _words in {"bool": "(?i:true|false)", "null": "(?i:null|~)", "merge": "<<"}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"{_words}$"), None)


def _described(error: Exception) -> str:
    if isinstance(error, ValidationError):
        # A misspelt key is the cause of a missing one, so it comes first.
        mistakes = sorted(error.errors(), key=lambda mistake: mistake["type"] != "extra_forbidden")
        return " ".join(map(_mistake, mistakes[:_MOST_MISTAKES]))
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        advice = 'Indent with plain spaces, and put quotes around a sign such as ">="'
        return f"line {error.problem_mark.line + 1}: {error.problem}. {advice}."
    return f"It cannot be read as YAML in UTF-8: {getattr(error, 'strerror', error)}."


def _mistake(mistake: Any) -> str:
    path, kind = mistake["loc"], mistake["type"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:]
    message = f"{mistake['msg'].removeprefix('Value error, ')}."
    if kind == "extra_forbidden":
        section = _SECTIONS[path[0]] if len(path) > 1 else Recipe
        message = f"There is no such key. {_nearest(path[-1], section.model_fields)}"
    elif kind == "literal_error":
        words = re.findall("'(.*?)'", mistake["ctx"]["expected"])
        message += f" {_nearest(str(mistake['input']), words)}"
    elif kind == "model_type":
        message = "It needs keys with values, each written as `key: value`."
    return f"{key or 'the top level'}: {message}"


def _nearest(word: str, choices: Collection[str]) -> str:
    if near := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {near[0]!r}?"
    return f"The choices are {name_some([*choices], most=25)}."


def _refuse_secrets(source: Source) -> None:
    found: list[str] = []
    kept_options(source.storage_options or {}, found)
    for protocol, path in map(split_url, [*source.path, *(source.val or [])]):
        if protocol != "file" and kept_path(path, is_http=protocol.startswith("http")) != path:
            found.append("the password or query in its path")
    if found:
        raise ValueError(
            f"A recipe is shared, so it holds nothing that may be a secret: {name_some(found)}. "
            "Use the environment, or pass storage_options= to from_recipe."
        )


def _beside(file: Path, path: str) -> str:
    if "://" in path:
        return path.rstrip("/")
    folder = os.path.realpath(file.parent)
    folder = glob.escape(folder) if glob.has_magic(path) else folder
    return os.path.normpath(os.path.join(folder, os.path.expanduser(path)))


def _check_blend(recipe: Recipe) -> None:
    """Also puts each group after those that it holds."""
    names = recipe.sources.keys() | recipe.groups.keys()
    with recipe.at("groups"):
        if both := recipe.sources.keys() & recipe.groups.keys():
            raise ValueError(f"A source has the name {min(both)!r} too. Rename the group.")
        try:
            inner_first = [*TopologicalSorter(recipe.groups).static_order()]
        except CycleError as error:
            raise ValueError(f"A group holds itself: {' in '.join(error.args[1])}.") from None
    recipe.groups = {name: recipe.groups[name] for name in inner_first if name in recipe.groups}
    blends = {f"groups.{name}": weights for name, weights in recipe.groups.items()}
    for number, phase in enumerate(recipe.phases):
        with recipe.at(f"phases[{number}].tokens"):
            if phase.tokens < recipe.seq_len:
                raise ValueError(f"{phase.tokens:,} tokens make no row of {recipe.seq_len:,}.")
        if phase.weights is not None:
            blends[f"phases[{number}].weights"] = phase.weights
    for key, weights in blends.items():
        with recipe.at(key):
            if unknown := sorted(weights.keys() - names):
                advice = _nearest(unknown[0], sorted(names))
                raise ValueError(f"There is no source or group {unknown[0]!r}. {advice}")
            if not any(weights.values()):
                raise ValueError("At least one weight must be above 0.")
