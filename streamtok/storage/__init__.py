"""Bytes from anywhere: listing files and reading ranges of them, locally or from a store."""

from streamtok.storage.files import File, Read, Store, Traffic
from streamtok.storage.listing import Listing, Match
from streamtok.storage.options import open_filesystem
from streamtok.storage.session import Session, with_session

__all__ = [
    "File",
    "Listing",
    "Match",
    "Read",
    "Session",
    "Store",
    "Traffic",
    "open_filesystem",
    "with_session",
]
