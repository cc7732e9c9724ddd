"""The `streamtok` command. It starts quickly: nothing here imports torch or a tokenizer.

A command is a plain function with typer's annotations. A parameter whose type is a kind of
`Keywords` stands for a group of options. What it returns is printed, and errors set the status.
"""

import inspect
import json
import logging
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

import streamtok
from streamtok.cli.examining import inspect as inspect_corpus
from streamtok.cli.examining import verify
from streamtok.cli.options import Keywords, flags_for, option
from streamtok.cli.output import Result, note, with_flags
from streamtok.cli.runs import is_recipe, named_function, plan, show
from streamtok.cli.writing import TokenizeCommand, convert, tokenize
from streamtok.errors import StreamtokError, printable

FAILED, MISUSED = 1, 2

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="streamtok")


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, typer.Option("--version", help="Show it.")] = False) -> None:
    """Inspect, check and make the token files that streamtok streams."""
    if version:
        print(streamtok.__version__)
        raise typer.Exit


class _NoteHandler(logging.Handler):
    def __init__(self, flags: set[str]) -> None:
        super().__init__(logging.WARNING)
        self._flags = flags

    def emit(self, record: logging.LogRecord) -> None:
        note(with_flags(record.getMessage(), self._flags))


def _register(function: Callable[..., Result]) -> None:
    groups: dict[str, Any] = {}
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter("context", keyword, annotation=typer.Context)]
    for name, parameter in inspect.signature(function).parameters.items():
        if isinstance(group := parameter.annotation, type) and issubclass(group, Keywords):
            groups[name] = group
            parameters += inspect.signature(group).parameters.values()
        else:
            parameters.append(parameter.replace(kind=keyword))
    parameters += flags_for(as_json=option(bool, "Print JSON.", "--json")).parameters.values()

    def command(context: typer.Context, as_json: bool, **arguments: Any) -> None:
        flags = {flag for p in context.command.params for flag in (*p.opts, *p.secondary_opts)}
        # Arguments in the user's own function or recipe are to be mended there, not with flags.
        if named_function(target := arguments.get("target", [])) or is_recipe(target):
            flags = set()
        for name, group in groups.items():
            keys = inspect.signature(group).parameters
            arguments[name] = group({key: arguments.pop(key) for key in keys})
        logging.getLogger("streamtok").addHandler(handler := _NoteHandler(flags))
        try:
            report, lines = function(**arguments)
        except (StreamtokError, ValueError, TypeError) as error:
            note(f"Error: {with_flags(str(error), flags)}")
            raise typer.Exit(FAILED if isinstance(error, StreamtokError) else MISUSED) from error
        finally:
            logging.getLogger("streamtok").removeHandler(handler)
        problems = [with_flags(problem, flags) for problem in report.get("problems", [])]
        if as_json:
            print(json.dumps(report, indent=2, default=lambda array: array.tolist()))
        else:
            for line in (*lines, *problems):
                print(printable(line))
        if problems:
            raise typer.Exit(FAILED)

    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    kind = TokenizeCommand if function is tokenize else None
    app.command(function.__name__, cls=kind, help=function.__doc__)(command)


for _function in (inspect_corpus, verify, convert, tokenize, plan, show):
    _register(_function)
