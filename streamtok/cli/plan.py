"""`streamtok plan`: a dry run."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from streamtok.cli.options import AsJson, CorpusOptions
from streamtok.cli.output import print_json, print_text
from streamtok.cli.target import RowOptions, RunOptions, Target, open_target

_EXPONENTS = {"K": "e3", "M": "e6", "B": "e9", "G": "e9", "T": "e12"}


def plan(
    target: Target,
    tokens: Annotated[str, Option(metavar="COUNT", help="The budget, such as 300B or 1.5e12.")],
    view: RowOptions,
    run: RunOptions,
    corpus: CorpusOptions,
    tokens_per_s: Annotated[
        str | None, Option(metavar="COUNT", help="The speed of all ranks, to get the bandwidth.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what a token budget takes from each source, and what a rank needs for it."""
    budget = _count("--tokens", tokens)
    speed = None if tokens_per_s is None else _count("--tokens-per-s", tokens_per_s)
    found = open_target(target, corpus, view, run).plan(budget, tokens_per_s=speed)
    if as_json:
        print_json(asdict(found))
    else:
        for line in str(found).split("\n"):
            print_text(line)


def _count(option: str, text: str) -> int:
    """Read a number as people write token counts.

    >>> _count("--tokens", "1.5T"), _count("--tokens", "2e3"), _count("--tokens", "1_000")
    (1500000000000, 2000, 1000)
    """
    try:
        return round(float(text[:-1] + _EXPONENTS.get(text[-1:].upper(), text[-1:])))
    except (ArithmeticError, ValueError):
        raise ValueError(f"{option} must be a number such as 300B, not {text!r}.") from None
