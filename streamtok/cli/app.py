"""Registers the commands, and turns their errors into a message and an exit status.

A command is a plain function with typer's annotations. A parameter whose type is a kind of
`Keywords` stands for a group of options.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Annotated, Any

import typer

import streamtok
from streamtok.cli.convert import convert
from streamtok.cli.inspect import inspect as inspect_corpus
from streamtok.cli.options import Keywords
from streamtok.cli.output import FAILED, INTERRUPTED, MISUSED, NoteHandler, note
from streamtok.cli.plan import plan
from streamtok.cli.show import show
from streamtok.cli.target import is_recipe, named_function
from streamtok.cli.tokenize import TokenizeCommand, tokenize
from streamtok.cli.verify import verify
from streamtok.cli.wording import flags_of, with_flags
from streamtok.errors import StreamtokError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main() -> None:
    app(prog_name="streamtok")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(streamtok.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Inspect, check and make the token files that streamtok streams."""


def _register(function: Callable[..., None]) -> None:
    signature = inspect.signature(function)
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in signature.parameters.items():
        if isinstance(group := parameter.annotation, type) and issubclass(group, Keywords):
            groups[name] = group
            parameters += inspect.signature(group).parameters.values()
        elif name != "context":
            parameters.append(parameter)

    @functools.wraps(function)
    def command(context: typer.Context, **arguments: Any) -> None:
        # Arguments in the user's own function or recipe are to be mended there, not with flags.
        target = arguments.get("target", [])
        flags = set() if named_function(target) or is_recipe(target) else flags_of(context)
        reword = functools.partial(with_flags, flags=flags)
        handler = NoteHandler(reword)
        logging.getLogger("streamtok").addHandler(handler)
        try:
            for name, group in groups.items():
                keys = inspect.signature(group).parameters
                arguments[name] = group({key: arguments.pop(key) for key in keys})
            if "context" in signature.parameters:
                arguments["context"] = context
            function(**arguments)
        except (StreamtokError, ValueError, TypeError) as error:
            note(f"Error: {reword(str(error))}")
            raise typer.Exit(FAILED if isinstance(error, StreamtokError) else MISUSED) from error
        except KeyboardInterrupt:
            note("Interrupted.")
            raise typer.Exit(INTERRUPTED) from None
        finally:
            logging.getLogger("streamtok").removeHandler(handler)

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters.append(inspect.Parameter("context", keyword, annotation=typer.Context))
    flat = [parameter.replace(kind=keyword) for parameter in parameters]
    command.__signature__ = signature.replace(parameters=flat)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    app.command(cls=TokenizeCommand if function is tokenize else None)(command)


for _function in (inspect_corpus, verify, convert, tokenize, plan, show):
    _register(_function)
