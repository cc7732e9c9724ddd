"""The Hugging Face Hub. A file is always read from the commit at which it was listed."""

import asyncio
import re
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from streamtok.concurrency import in_thread
from streamtok.storage.files import File, Store
from streamtok.storage.remote.clouds import CloudClient, Pass
from streamtok.storage.remote.generic import Info
from streamtok.storage.remote.http import checked_range
from streamtok.storage.remote.retry import Retrier
from streamtok.storage.remote.silence import LOGGING_IN_S, excused

_HUB_PATH = re.compile(
    r"(?P<kind>(?:datasets|spaces|models|kernels)/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?P<rest>/.*)?",
    re.DOTALL,
)


class HubClient(CloudClient):
    def __init__(self, store: Store, retrier: Retrier) -> None:
        super().__init__(store, retrier)
        from huggingface_hub import HfApi

        endpoint, token = map(self._options.get, ("endpoint", "token"))
        self._api: Any = HfApi(endpoint=endpoint, token=token)
        self._web.expect_redirects(self._api.endpoint)
        self._commits: dict[tuple[str, ...], str] = {}
        self._resolving = asyncio.Lock()

    async def stat(self, path: str) -> File | None:
        is_a_repository = (parts := _hub_parts(path)) and not parts[3].strip("/")
        return None if is_a_repository else await super().stat(path)

    async def read(self, file: File, offset: int, size: int) -> memoryview:
        if not file.pinned_path:  # The Hub's buckets have no commits.
            return await self._read_by_library(file, offset, size)
        span = range(offset, offset + size)
        return checked_range(file, span, await self._get(file, span), "")

    async def _new_pass(self, bucket: str) -> Pass:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        def url_of(file: File) -> str:
            kind, repo, commit, rest = _hub_parts(file.pinned_path) or ("",) * 4
            return f"{self._api.endpoint}/{kind}{repo}/resolve/{commit}{quote(rest)}"

        return Pass(url_of, await in_thread(partial(build_hf_headers, token=self._api.token)))

    async def _call(self, method: str, path: str, **arguments: Any) -> Any:
        if parts := _hub_parts(path):
            with excused(LOGGING_IN_S):
                await self._pin(*parts[:3])
        if method == "info":
            arguments["refresh"] = True  # Or it lists the whole folder.
        if method == "cat_file":
            arguments["cache_type"] = "none"  # Or it reads ahead.
        return await super()._call(method, path, **arguments)

    async def _pin(self, kind: str, repo: str, revision: str) -> None:
        async with self._resolving:
            if (kind, repo, revision) not in self._commits:
                asked = {"revision": revision or None, "repo_type": kind.removesuffix("s/") or None}
                found = await in_thread(partial(self._api.repo_info, repo, expand=["sha"], **asked))
                self._commits[kind, repo, revision] = found.sha

    def _url(self, path: str) -> str:
        if (parts := _hub_parts(path)) is None:
            return super()._url(path)
        return f"hf://{parts[0]}{parts[1]}@{self._commits[parts[:3]]}{parts[3]}"

    def _describe(self, path: str, info: Info) -> File:
        # Its version is its blob's, which a push of other files leaves alone.
        pinned_path = self._url(path).removeprefix("hf://") if _hub_parts(path) else ""
        return replace(super()._describe(path, info), pinned_path=pinned_path)


def _hub_parts(path: str) -> tuple[str, str, str, str] | None:
    """Split the path of something in a repository. Any other path gives None.

    >>> _hub_parts("datasets/org/name@refs/pr/1/data/a.bin")
    ('datasets/', 'org/name', 'refs/pr/1', '/data/a.bin')
    """
    if path.startswith("buckets/") or not (found := _HUB_PATH.fullmatch(path)):
        return None
    kind, repo, revision, rest = found.groups("")
    return kind.removeprefix("models/"), repo, unquote(revision), rest
