"""`streamtok plan`: a dry run."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from streamtok.cli.options import CorpusOptions
from streamtok.cli.output import Result
from streamtok.cli.target import RowOptions, RunOptions, Target, open_target
from streamtok.recipes.schema import count_of


def plan(
    target: Target,
    view: RowOptions,
    run: RunOptions,
    corpus: CorpusOptions,
    tokens: Annotated[
        str | None, Option(metavar="COUNT", help="The budget, such as 300B. A recipe has its own.")
    ] = None,
    tokens_per_s: Annotated[
        str | None, Option(metavar="COUNT", help="The speed of all ranks, to get the bandwidth.")
    ] = None,
) -> Result:
    """Show what a token budget takes from each source, and what a rank needs for it."""
    budget, speed = _count("--tokens", tokens), _count("--tokens-per-s", tokens_per_s)
    found = open_target(target, corpus, view, run).plan(budget, tokens_per_s=speed)
    return asdict(found), str(found).split("\n")


def _count(option: str, text: str | None) -> int | None:
    try:
        return None if text is None else count_of(text)
    except ValueError as error:
        raise ValueError(f"{option} {error}.") from None
