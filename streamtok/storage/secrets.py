"""Tells keys, passwords and signatures from settings, for messages and for pickles."""

import os
import re
from collections.abc import Mapping
from typing import Any

_SECRET_NAME = re.compile(
    r"key(?!s)|secret|token|pass|pwd|credential|auth|cookie|sas|signature(?!_version)"
    r"|^username$",  # One of s3fs's names for the key.
    re.IGNORECASE,
)
_WAYS_TO_LOG_IN = ("anon", "google_default", "cache", "cloud", "browser")  # gcsfs's `token`.
_PLAIN_HEADERS = re.compile(r"accept(-\w+)?|user-agent|cache-control|host", re.IGNORECASE)
_PLAIN_FIELDS = re.compile(r"(alt|dl|download|raw|generation|versionid)=", re.IGNORECASE)
_PLAIN_AZURE_FIELDS = re.compile(r"(?i)(AccountName|\w*Endpoint\w*)=[^?@]*")
_HTTP_LOGIN = re.compile(r"^[^/?#]*@")
# Elsewhere a name before "@" is no secret, and "?" may be a glob's.
_LOGIN = re.compile(r"^([^/@:]*):[^/]*@")
_QUERY = re.compile(r"\?[\w.%-]+=.*", re.DOTALL)


def shown_path(path: str, *, is_http: bool) -> str:
    """Return what follows `://` without any password or query.

    >>> shown_path("me:pw@host/a?.bin?sig=1", is_http=False)
    'host/a?.bin'
    """
    if is_http:
        return re.split("[?#]", _HTTP_LOGIN.sub("", path), maxsplit=1)[0]
    return _QUERY.sub("", _LOGIN.sub("", path))


def kept_path(path: str, *, is_http: bool) -> str:
    """Return as much of what follows `://` as is known to be no secret.

    >>> kept_path("me:pw@host/a.bin?download=true&sig=1", is_http=True)
    'host/a.bin?download=true'
    >>> kept_path("me:pw@host/a.bin", is_http=False)
    'me@host/a.bin'
    """
    if not is_http:
        return _LOGIN.sub(r"\1@", path)
    place, _, query = _HTTP_LOGIN.sub("", path).partition("#")[0].partition("?")
    query = "&".join(filter(_PLAIN_FIELDS.match, query.split("&")))
    return f"{place}?{query}" if query else place


def kept_options(options: Mapping[Any, Any], left_out: list[str], within: str = "") -> Any:
    """Return `options` without secrets at any depth, adding the names of those to `left_out`.

    >>> names = []
    >>> kept_options({"s3": {"secret": "x", "endpoint_url": "http://a"}}, names), names
    ({'s3': {'endpoint_url': 'http://a'}}, ['secret'])
    """
    kept = {}
    for name, value in options.items():
        if within.endswith("headers"):
            is_secret = not _PLAIN_HEADERS.fullmatch(str(name))
        else:
            is_secret = bool(_SECRET_NAME.search(str(name))) and not _is_a_choice(value)
        if name == "connection_string" and isinstance(value, str):  # It holds Azure's endpoint too.
            kept[name] = ";".join(filter(_PLAIN_AZURE_FIELDS.fullmatch, value.split(";")))
            left_out += [f"part of {name}"] * (kept[name] != value.strip(";"))
        elif isinstance(value, Mapping) and not is_secret:
            kept[name] = kept_options(value, left_out, str(name))
        elif isinstance(value, str) and re.search("://|:.*@", value) and not is_secret:
            *start, path = re.split("(://)", value, maxsplit=1)
            kept[name] = "".join(start) + kept_path(path, is_http=True)
            left_out += [f"part of {name}"] * (kept[name] != value)
        elif is_secret or not _is_plain(value):
            left_out.append(str(name))
        else:
            kept[name] = value
    return kept


def _is_a_choice(value: object) -> bool:
    """Whether a value only says where to find a secret, or that none is needed."""
    if isinstance(value, str | os.PathLike):
        return value in _WAYS_TO_LOG_IN or os.path.isfile(value)
    return value is None or isinstance(value, bool)


def _is_plain(value: object) -> bool:
    """Any other object, such as a session or a list of headers, may hold anything."""
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | float) or _is_a_choice(item) for item in value)
    return value is None or isinstance(value, str | int | float | os.PathLike)
