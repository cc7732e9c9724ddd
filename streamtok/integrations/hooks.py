"""Changes to other libraries' objects that leave no trace, in a pickle or after a block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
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


@contextmanager
def changed(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an attribute another value for a while."""
    usual = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, usual)
