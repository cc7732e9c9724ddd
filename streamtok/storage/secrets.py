"""What messages and pickles may hold of a URL or of `storage_options`: only what is listed here."""

import os
import re
from collections.abc import Mapping
from typing import Any

_HARMLESS = {
    *("endpoint_url", "endpoint", "base_url", "host", "port", "proxy", "http", "https"),
    *("user", "key_filename", "user-agent", "accept", "cache-control"),
    *("profile", "region", "region_name", "verify", "addressing_style", "signature_version"),
    *("project", "requester_pays", "account_name", "account_host", "tenant_id", "client_id"),
}
_GROUPS = ("client_kwargs", "config_kwargs", "headers", "proxies")
_MAY_HOLD_A_LOGIN = re.compile(r":.*@|[?#]")
_WAYS_TO_LOG_IN = ("anon", "google_default", "cache", "cloud", "browser")  # gcsfs's `token`.
# `split_url` refuses a URL whose login might end anywhere else.
_HTTP_PARTS = re.compile(r"(?:[^/?#]*@)?([^?#]*)([^#]*).*", re.DOTALL)
# Elsewhere a name before "@" is no secret, and "?" may be a glob's.
_OTHER_PARTS = re.compile(r"(?:[^/@:]*:[^/]*@)?(.*?)(\?[\w.%-]+=.*|)", re.DOTALL)
_HARMLESS_QUERY = re.compile(r"(?i)([?&](alt|dl|download|raw|generation|versionid)=[^&]*)*")


def place_and_query(path: str, *, is_http: bool) -> tuple[str, str]:
    """Split what follows `://`, leaving out any login.

    >>> place_and_query("me:pw@host/a?.bin?sig=1", is_http=False)
    ('host/a?.bin', '?sig=1')
    """
    parts = (_HTTP_PARTS if is_http else _OTHER_PARTS).fullmatch(path)
    assert parts is not None
    return parts[1], parts[2]


def kept_path(path: str, *, is_http: bool) -> str:
    """Return the host and the path, and the query too if all of it is known to be harmless."""
    place, query = place_and_query(path, is_http=is_http)
    return place + query if _HARMLESS_QUERY.fullmatch(query) else place


def kept_options(options: Mapping[Any, Any], left_out: list[str]) -> dict[Any, Any]:
    """Return the options that are known to be harmless, and add the others' names to `left_out`.

    >>> names = []
    >>> kept_options({"s3": {"novel": "x", "endpoint_url": "http://a"}}, names), names
    ({'s3': {'endpoint_url': 'http://a'}}, ['novel'])
    """
    kept: dict[Any, Any] = {}
    for name, value in options.items():
        if is_section(name, value) or (name in _GROUPS and isinstance(value, Mapping)):
            kept[name] = kept_options(value, left_out)
        elif isinstance(value, bool | None) or _is_harmless(str(name).lower(), value):
            kept[name] = value
        else:
            left_out.append(str(name))
    return kept


def is_section(name: str, value: object) -> bool:
    """Whether an option holds the options of one kind of store."""
    if name in _GROUPS or not isinstance(value, Mapping):  # Spares most programs the import.
        return False
    import fsspec

    return name in fsspec.available_protocols() or name in fsspec.registry


def _is_harmless(name: str, value: object) -> bool:
    if not isinstance(value, str | int | os.PathLike):
        return False
    if name == "token":
        return value in _WAYS_TO_LOG_IN or os.path.isfile(str(value))
    return name in _HARMLESS and not _MAY_HOLD_A_LOGIN.search(str(value))
