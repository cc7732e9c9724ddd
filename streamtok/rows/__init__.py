"""Rows: the ways of seeing a corpus as training examples."""

from streamtok.rows.base import Cuts, Rows
from streamtok.rows.spans import Fetched, Spans
from streamtok.rows.windows import windows

__all__ = ["Cuts", "Fetched", "Rows", "Spans", "windows"]
