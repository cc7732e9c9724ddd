"""Stores across a network: S3, HTTP, other clouds and any fsspec filesystem.

A client (`s3`, `http`, `clouds`, `hub`, `generic`) makes single requests and checks the replies.
`backend` and `retry` do the rest for all of them: ordering, concurrency, hedging and retries.
"""

import resource

from streamtok.storage.files import Backend, Store, Traffic
from streamtok.storage.options import filesystem_class, options_for
from streamtok.storage.remote.backend import Client, RemoteBackend
from streamtok.storage.remote.clouds import AzureClient, GoogleClient
from streamtok.storage.remote.generic import GenericClient
from streamtok.storage.remote.http import HttpClient
from streamtok.storage.remote.hub import HubClient
from streamtok.storage.remote.retry import Retrier

__all__ = ["connect"]

_MOST_CONNECTIONS, _MOST_THREADS = 256, 16
_CLOUDS: dict[str, type[GenericClient]] = {
    **dict.fromkeys(("gs", "gcs"), GoogleClient),
    **dict.fromkeys(("az", "abfs", "abfss"), AzureClient),
    "hf": HubClient,
}


def connect(store: Store, traffic: Traffic) -> Backend:
    """Return a backend for `store`, for use on the running event loop only."""
    retrier = Retrier(store, traffic, _most_at_once(store))
    return RemoteBackend(store, traffic, _client_for(store, retrier), retrier)


def _most_at_once(store: Store) -> int:
    is_known = store.is_http or store.is_s3 or store.protocol in _CLOUDS
    if not (is_known or filesystem_class(store).async_impl):
        return _MOST_THREADS
    # Leave most of the process's file descriptors to others.
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(4, allowed // 4) if 0 < allowed < 4 * _MOST_CONNECTIONS else _MOST_CONNECTIONS


def _client_for(store: Store, retrier: Retrier) -> Client:
    if store.is_http:
        return HttpClient(store)
    if store.is_s3:
        from fsspec.config import conf

        from streamtok.storage.remote import s3  # botocore is slow to import.

        given = {**conf.get("s3", {}), **conf.get("s3a", {}), **options_for(store)}
        options = {name: value for name, value in given.items() if value is not None}
        if not s3.needs_s3fs(options):
            return s3.S3Client(store, retrier, options)
    return _CLOUDS.get(store.protocol, GenericClient)(store, retrier)
