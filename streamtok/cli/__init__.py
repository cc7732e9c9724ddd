"""The `streamtok` command. It starts quickly: nothing here imports torch or a tokenizer."""

from streamtok.cli.app import app, main

__all__ = ["app", "main"]
