"""Rows: the ways of seeing a corpus as training examples."""

from streamtok.rows.base import Rows
from streamtok.rows.documents import documents, packed, pairs
from streamtok.rows.layout import Layout, Spans
from streamtok.rows.windows import windows

__all__ = ["Layout", "Rows", "Spans", "documents", "packed", "pairs", "windows"]
