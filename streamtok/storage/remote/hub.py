"""The Hugging Face Hub. A file is always read from the commit at which it was listed."""

import asyncio
import re
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from streamtok.concurrency import in_thread
from streamtok.storage.files import File, Store, Traffic
from streamtok.storage.remote.backend import MOST_AT_ONCE
from streamtok.storage.remote.generic import GenericBackend, Info
from streamtok.storage.remote.http import checked_range
from streamtok.storage.remote.retry import LOGGING_IN_S, excused
from streamtok.storage.remote.web import Web

_HUB_PATH = re.compile(
    r"(?!buckets/)(?P<kind>(?:datasets|spaces|models|kernels)/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?P<rest>/.*)?",
    re.DOTALL,
)


class HubBackend(GenericBackend):
    _notices_changes = True

    def __init__(self, store: Store, traffic: Traffic) -> None:
        super().__init__(store, traffic, MOST_AT_ONCE)
        from huggingface_hub import HfApi
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        endpoint, token = map(self._options.get, ("endpoint", "token"))
        self._api: Any = HfApi(endpoint=endpoint, token=token)
        self._log_in = partial(build_hf_headers, token=token)
        self._web = Web({}, redirects=True)
        self._commits: dict[tuple[str, ...], str] = {}
        self._resolving = asyncio.Lock()

    async def _stat(self, path: str) -> File | None:
        is_a_repository = not _hub_parts(path)[3].strip("/")
        return None if is_a_repository else await super()._stat(path)

    async def _read(self, file: File, span: range) -> memoryview:
        # Not through the library, which would ask the Hub where the file lies for each range.
        kind, repo, commit, rest = _hub_parts(file.pinned_path)
        url = f"{self._api.endpoint}/{kind}{repo}/resolve/{commit}{quote(rest)}"
        login = await in_thread(self._log_in)
        return checked_range(file, span, await self._web.get(url, span, login))

    async def _disconnect(self) -> None:
        await self._web.aclose()

    async def _call(self, method: str, path: str, **arguments: Any) -> Any:
        with excused(LOGGING_IN_S):
            await self._pin(*_hub_parts(path)[:3])
        if method == "info":
            arguments["refresh"] = True  # Or it lists the whole folder.
        return await super()._call(method, path, **arguments)

    async def _pin(self, kind: str, repo: str, revision: str) -> None:
        async with self._resolving:
            if (kind, repo, revision) not in self._commits:
                asked = {"revision": revision or None, "repo_type": kind.removesuffix("s/") or None}
                found = await in_thread(partial(self._api.repo_info, repo, expand=["sha"], **asked))
                self._commits[kind, repo, revision] = found.sha

    def _url(self, path: str) -> str:
        kind, repo, revision, rest = _hub_parts(path)
        return f"hf://{kind}{repo}@{self._commits[kind, repo, revision]}{rest}"

    def _describe(self, path: str, info: Info) -> File:
        # Its version is its blob's, which a push of other files leaves alone.
        pinned_path = self._url(path).removeprefix("hf://")
        return replace(super()._describe(path, info), pinned_path=pinned_path)


def _hub_parts(path: str) -> tuple[str, str, str, str]:
    """Split the path of something in a repository.

    >>> _hub_parts("datasets/org/name@refs/pr/1/data/a.bin")
    ('datasets/', 'org/name', 'refs/pr/1', '/data/a.bin')
    """
    if not (found := _HUB_PATH.fullmatch(path)):
        raise ValueError("name a repository, as in hf://datasets/org/name, or download the files")
    kind, repo, revision, rest = found.groups("")
    return kind.removeprefix("models/"), repo, unquote(revision), rest
