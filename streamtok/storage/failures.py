"""Sorts failures into those that may pass and those that will not, and waits out the first kind.

There is one retry loop, for mounts and stores alike: jittered back-off, within `patience_s`.
Other libraries put signed URLs and credentials into their exceptions, so theirs are never chained
to ours. Only a redacted line of text crosses over.
"""

import asyncio
import logging
import math
import random
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from streamtok.errors import StorageError, printable
from streamtok.storage.files import DeniedError, Store, Traffic
from streamtok.storage.secrets import kept_options

T = TypeVar("T")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 8.0
_WARN_AFTER_S, _WARN_EVERY_S = 2.0, 30.0

_log = logging.getLogger("streamtok")
_PASSING_STATUSES = {408, 425, 429, *range(500, 600)} - {501, 505}
_PASSING_CODES = {"RequestTimeout", "SlowDown", "Throttling", "ThrottlingException"}
_MISTAKES = (ValueError, TypeError, AttributeError, LookupError, ImportError, NotImplementedError)
_LIMIT_RESET = re.compile(r"\br=0;\s*t=(\d+)")  # The Hub's: no requests remain, for t seconds.
_SECRET_URL_PARTS = re.compile(r"""(?<=//)[^\s'"]*@|\?[^'"\n]+""")

_ADVICE = (
    "Check the URL, and that the credentials (from storage_options or the environment) or the "
    "URL's signature are present, unexpired and allowed to read it."
)
_ADVICE_BY_SIGN = {
    "CERTIFICATE_VERIFY_FAILED": "Name its authority in SSL_CERT_FILE, or AWS_CA_BUNDLE for S3.",
    "Unable to locate credentials": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or "
    "AWS_PROFILE, or pass key and secret in storage_options, or anon=True for a public bucket.",
}


@dataclass(eq=False)
class TransientError(Exception):
    """A failure that trying again may cure."""

    reason: str
    path: str = ""
    lost_s: float = 0.0
    """How long the attempt waited in vain."""
    wait_s: float = 0.0
    """How long the store asked to be left alone."""


class Patience:
    def __init__(self, store: Store, traffic: Traffic) -> None:
        self._store = store
        self._traffic = traffic
        self._jitter = random.Random()  # Not the global generator, which the trainer has seeded.
        self._warned_at = -math.inf

    async def repeat(self, attempt: Callable[[float], Awaitable[T]]) -> T:
        """Call `attempt`, with the seconds lost so far, while it raises `TransientError`.

        Time is added up, not read off a clock, so that a job which its scheduler suspended wakes
        with its patience intact.
        """
        patience_s = self._store.patience_s
        waited_s, pause_s, attempts = 0.0, _FIRST_PAUSE_S, 0
        while True:
            try:
                return await attempt(waited_s)
            except TransientError as error:
                url, reason, wait_s = self._store.url(error.path), error.reason, error.wait_s
                waited_s += error.lost_s
            attempts += 1
            if waited_s >= patience_s:
                gave_up = StorageError(
                    f"Gave up on {url} after {waited_s:.0f} s and {attempts} "
                    f"attempt{'s' * (attempts > 1)}. The last failure: {reason}. Check the store "
                    "and the network, or pass a larger patience_s to open_corpus."
                )
                raise self._store.with_note(gave_up)
            is_news = time.monotonic() - self._warned_at >= _WARN_EVERY_S
            if is_news and waited_s + wait_s >= min(_WARN_AFTER_S, patience_s / 4):
                self._warned_at = time.monotonic()
                trouble = f"Reading {url} has been failing for {waited_s:.0f} s ({reason})."
                _log.warning("%s Retrying for up to %g s in all.", trouble, patience_s)
            self._traffic.retries += 1
            sleep_s = min(wait_s + pause_s * self._jitter.uniform(0.5, 1.0), patience_s - waited_s)
            await asyncio.sleep(sleep_s)
            waited_s += sleep_s
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


class MissingError(StorageError):
    """The store says that there is nothing at a path."""


class StatusError(Exception):
    """An HTTP reply that brings no data."""

    def __init__(
        self, status: int, headers: Mapping[str, str], code: str = "", message: str = ""
    ) -> None:
        super().__init__(f"HTTP {status} {code}".rstrip() + f": {message}".rstrip(":. "))
        self.code = code
        self.status = status
        self.headers = headers
        self.may_pass = status in _PASSING_STATUSES or code in _PASSING_CODES


def diagnose(error: Exception, store: Store, path: str) -> StorageError | TransientError:
    """Turn whatever a request for `path` raised into an error that is safe to show."""
    if isinstance(error, StorageError):
        return error
    reply = as_status(error)
    status, cause = reply and reply.status, reply or error
    kind = "" if isinstance(cause, StatusError | TransientError) else f"{type(cause).__name__}: "
    reason = redact(f"{kind}{cause}".rstrip(":. "), store)
    what = f"Could not read {store.url(path)}: {reason}."

    # Not on a 503: MinIO asks for a minute while it starts, and is ready within a second.
    if reply and status == 429:
        reset = _LIMIT_RESET.search(reply.headers.get("ratelimit", ""))
        if (wait := reset[1] if reset else reply.headers.get("retry-after", "")).isdecimal():
            reason = f"{reason}, a rate limit that ends in {wait} s"
            return TransientError(reason, wait_s=float(wait))
    if reply and reply.may_pass:
        return TransientError(reason)
    if status in (401, 403) or isinstance(error, PermissionError):
        return DeniedError(f"{what} {_ADVICE}")
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        return MissingError(f"{what} Check the URL, and that it has not been moved or deleted.")
    if status in (412, 416):
        return store.changed(path, "it was replaced or cut short")
    for sign, advice in _ADVICE_BY_SIGN.items():  # Each library wraps these in its own way.
        if sign in str(error):
            return StorageError(f"{what} {advice}")
    if reply or isinstance(error, (*_MISTAKES, IsADirectoryError, NotADirectoryError)):
        return StorageError(f"{what} {_ADVICE}")
    return TransientError(reason)


def as_status(error: BaseException | None, depth: int = 8) -> StatusError | None:
    """Find the HTTP reply behind an exception of ours, botocore's, aiohttp's, httpx's or gcsfs'."""
    if isinstance(error, StatusError):
        return error
    # With a cause, aiohttp's error is a garbled reply, which it reports as status 400.
    if error is None or not depth or (error.__cause__ and "aiohttp" in type(error).__module__):
        return None
    response = getattr(error, "response", None)
    if isinstance(response, dict) and (metadata := response.get("ResponseMetadata")):
        code = response.get("Error", {}).get("Code") or ""
        status, headers = metadata.get("HTTPStatusCode", 500), metadata.get("HTTPHeaders", {})
        return StatusError(status, headers, "" if code.isdigit() else code)
    if type(error) is OSError and str(error).startswith("Forbidden"):  # As gcsfs puts it.
        return StatusError(403, {})
    for owner, name in ((response, "status_code"), (error, "status"), (error, "code")):
        if isinstance(status := getattr(owner, name, None), int) and 400 <= status < 600:
            return StatusError(status, getattr(response, "headers", None) or {})
    return as_status(error.__cause__, depth - 1)


def redact(text: str, store: Store) -> str:
    """Hide each option that a pickle would leave out, and the login and query of any URL."""
    secrets = {*_strings(store.options)} - {*_strings(kept_options(store.options, []))}
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return printable(_SECRET_URL_PARTS.sub("", text)[:300])


def _strings(option: Any) -> Iterator[str]:
    if isinstance(option, str) and len(option) >= 4:
        yield option
    elif isinstance(option, Mapping | list | tuple):
        for item in option.values() if isinstance(option, Mapping) else option:
            yield from _strings(item)
