"""The Hugging Face Hub. A file is always read from the commit at which it was listed."""

import asyncio
import re
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from streamtok.concurrency import in_thread
from streamtok.storage.files import File, Store
from streamtok.storage.remote.backend import confirm_unchanged
from streamtok.storage.remote.generic import GenericClient, Info
from streamtok.storage.remote.http import checked_range
from streamtok.storage.remote.retry import LOGGING_IN_S, Retrier, excused
from streamtok.storage.remote.web import Web

_HUB_PATH = re.compile(
    r"(?P<kind>(?:datasets|spaces|models|kernels)/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?P<rest>/.*)?",
    re.DOTALL,
)


class HubClient(GenericClient):
    notices_changes = True

    def __init__(self, store: Store, retrier: Retrier) -> None:
        super().__init__(store, retrier)
        from huggingface_hub import HfApi
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        endpoint, token = map(self._options.get, ("endpoint", "token"))
        self._api: Any = HfApi(endpoint=endpoint, token=token)
        self._log_in = partial(build_hf_headers, token=token)
        self._web = Web({})
        self._web.expect_redirects(self._api.endpoint)
        self._commits: dict[tuple[str, ...], str] = {}
        self._resolving = asyncio.Lock()

    async def stat(self, path: str) -> File | None:
        is_a_repository = (parts := _hub_parts(path)) and not parts[3].strip("/")
        return None if is_a_repository else await super().stat(path)

    async def read(self, file: File, span: range) -> memoryview:
        if (parts := _hub_parts(file.pinned_path)) is None:  # The Hub's buckets have no commits.
            data = await super().read(file, span)
            await confirm_unchanged(self, file)
            return data
        # Not through the library, which would ask the Hub where the file lies for each range.
        kind, repo, commit, rest = parts
        url = f"{self._api.endpoint}/{kind}{repo}/resolve/{commit}{quote(rest)}"
        login = await in_thread(self._log_in)
        return checked_range(file, span, await self._web.get(url, span, login))

    async def aclose(self) -> None:
        await self._web.aclose()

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
