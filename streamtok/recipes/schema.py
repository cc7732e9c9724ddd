"""What a recipe may say. Reading one finds each mistake that takes no data, and runs no code."""

import glob
import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cache, partial
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate, chain
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model

from streamtok.corpus import open_corpus
from streamtok.errors import StreamtokError, name_some, nearest, printable
from streamtok.order import Lanes, Shuffle
from streamtok.rows import Rows, documents, packed, pairs, windows
from streamtok.storage.files import split_url
from streamtok.storage.secrets import kept_options, kept_path
from streamtok.subsets.choosing import Comparison

MAKERS: dict[str, Callable[..., Rows]] = {
    "windows": windows,
    "masked_windows": partial(windows, document_masks=True),
    "packed": packed,
    "documents": documents,
    "pairs": pairs,
}
_CONVERTED = {int: int, int | None: int, bool: bool, float: float}
"""A file's words become these types. Any other is left to the function that takes it."""
_COUNT = re.compile(r"(\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d\d?)?) ?([kmbgt]?)", re.IGNORECASE)
_EXPONENTS = {"": 0, "K": 3, "M": 6, "B": 9, "G": 9, "T": 12}
_MOST_MISTAKES = 5
_MOST_CHARACTERS = 20_000_000


def count_of(text: object) -> int:
    """Read a whole number as people write token counts.

    >>> count_of("1.5T"), count_of("2e3"), count_of("1_000")
    (1500000000000, 2000, 1000)
    """
    found = _COUNT.fullmatch(str(text))
    count = Fraction(found[1]) * 10 ** _EXPONENTS[found[2].upper()] if found else None
    # In much of the world, 300.000 is three hundred thousand.
    if count is None or count.denominator > 1 or re.fullmatch(r"\d+\.000", str(text)):
        raise ValueError(f"must be a whole number such as 300B, 1e9 or 300_000, not {text!r:.60}")
    return int(count)


def _fraction_text(number: object) -> str:
    """As text, 0.1 is exactly a tenth. An older pydantic lets a division by zero through."""
    if re.search(r"/\s*0+\s*$", str(number)):
        raise ValueError("cannot be divided by zero")
    return str(number)


Count = Annotated[int, BeforeValidator(count_of)]
Size = Annotated[Count, Field(gt=0)]
Sizes = Annotated[
    dict[Count, Size], BeforeValidator(lambda size: size if isinstance(size, dict) else {0: size})
]
Weights = dict[str, Annotated[Fraction, BeforeValidator(_fraction_text), Field(ge=0)]]
Paths = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(lambda path: path if isinstance(path, list) else [path]),
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


def _keywords_of(*functions: Callable[..., Any]) -> Any:
    """Make a section whose keys are the functions' keywords. They keep their own defaults."""
    fields: dict[str, Any] = {
        name: (_CONVERTED.get(parameter.annotation, Any), None)
        for function in functions
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    return create_model("Keywords", __base__=Section, **fields)


class RowOptions(_keywords_of(*MAKERS.values())):  # type: ignore[misc]
    pass


class Source(_keywords_of(open_corpus)):  # type: ignore[misc]
    path: Paths
    val: Annotated[Paths | None, BeforeValidator(lambda path: [] if path is False else path)] = None
    where: list[tuple[str, Comparison, Any]] = Field(default_factory=list)
    mute: list[Count] = Field(default_factory=list)
    storage_options: dict[str, Any] | None = None

    @property
    def options(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude={"path", "val", "where", "mute"})


class Phase(Section):
    tokens: Size
    weights: Weights | None = None


class Recipe(Section):
    seq_len: Size
    rows: Literal["windows", "masked_windows", "packed", "documents", "pairs"] | None = None
    row_options: RowOptions = Field(default_factory=RowOptions)
    seed: Annotated[int, BeforeValidator(str)] = 0
    shuffle: Literal[True, False, "exact"] = True
    global_batch_size: Sizes | None = None
    max_passes: Annotated[float, Field(gt=0)] | None = None
    sources: Annotated[dict[str, Source], Field(min_length=1)]
    groups: dict[str, Weights] = {}
    phases: Annotated[list[Phase], Field(min_length=1)]
    skip: list[tuple[Count, Count]] = []
    after: Annotated[str, Field(min_length=1)] | None = None

    _file: Path | None = None
    _earlier: "Recipe | None" = None

    @property
    def edges(self) -> list[int]:
        """The position at which each phase starts, and that at which the last ends."""
        return [0, *accumulate(phase.tokens // self.seq_len for phase in self.phases)]

    @property
    def num_rows(self) -> int:
        return self.edges[-1]

    @property
    def skipped_steps(self) -> list[range]:
        return [range(start, stop) for start, stop in self.skip]

    @property
    def shuffling(self) -> Shuffle:
        return Lanes() if self.shuffle is True else self.shuffle

    def settings_with(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return the keywords of `Pipeline`. `after` works from the file alone, so that decides."""
        decided: dict[str, Any] = {"seed": self.seed, "shuffle": self.shuffle}
        decided |= {"repeat": False, "last_batch": "drop"}
        if sizes := self.global_batch_size:
            decided["global_batch_size"] = sizes[0] if sizes.keys() == {0} else sizes
        for key, value in decided.items():
            with self.at(key):
                if options.get(key) not in (None, value):
                    raise ValueError(f"The recipe makes it {value}, so leave out {key}=.")
        return options | decided | {"shuffle": self.shuffling}

    @contextmanager
    def at(self, key: str) -> Iterator[None]:
        """Put the file and the key in front of what goes wrong, if there is a file."""
        try:
            yield
        except (StreamtokError, ValueError, TypeError) as error:
            if self._file:
                error.args = (printable(f"{self._file}: {key}: {error}"),)
            raise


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
        sections = {"sources": Source, "phases": Phase, "row_options": RowOptions}
        section = sections[path[0]] if len(path) > 1 else Recipe
        message = f"There is no such key. {nearest(path[-1], section.model_fields)}"
    elif kind == "literal_error":
        words = re.findall("'(.*?)'", mistake["ctx"]["expected"])
        message += f" {nearest(str(mistake['input']), words)}"
    elif kind == "model_type":
        message = "It needs keys with values, each written as `key: value`."
    return f"{key or 'the top level'}: {message}"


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
                advice = nearest(unknown[0], sorted(names))
                raise ValueError(f"There is no source or group {unknown[0]!r}. {advice}")
            if not any(weights.values()):
                raise ValueError("At least one weight must be above 0.")
