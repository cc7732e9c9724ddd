"""Keeps our hooks out of a model that is saved."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Unsaved:
    """A hook that does not make its model need streamtok to be loaded."""

    hook: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # A function of the standard library that takes any arguments, and does nothing.
        return getattr, (nullcontext(), "__exit__")
