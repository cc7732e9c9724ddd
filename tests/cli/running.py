"""Runs the command in this process."""

import json

from typer.testing import CliRunner

from streamtok.cli import app


def run(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_json(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status).stdout)


def error_of(*arguments, status=1):
    result = run(*arguments, status=status)
    assert result.stdout == ""
    return result.stderr
