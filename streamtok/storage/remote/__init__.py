"""Stores across a network: S3, HTTP, other clouds and any fsspec filesystem.

A client (`s3`, `http`, `clouds`, `hub`, `generic`) makes single requests and checks the replies.
`backend` does the rest for all of them: ordering, concurrency, hedging and retries.
"""

from streamtok.storage.files import Backend, Store, Traffic
from streamtok.storage.options import options_for
from streamtok.storage.remote.backend import Client, RemoteBackend
from streamtok.storage.remote.clouds import AzureClient, GoogleClient
from streamtok.storage.remote.generic import GenericClient
from streamtok.storage.remote.http import HttpClient
from streamtok.storage.remote.hub import HubClient
from streamtok.storage.remote.keeping import KeepingBackend
from streamtok.storage.remote.retry import Retrier

__all__ = ["connect"]

_CLOUDS: dict[str, type[GenericClient]] = {
    **dict.fromkeys(("gs", "gcs"), GoogleClient),
    **dict.fromkeys(("az", "abfs", "abfss"), AzureClient),
    "hf": HubClient,
}


def connect(store: Store, traffic: Traffic) -> Backend:
    """Return a backend for `store`, for use on the running event loop only."""
    retrier = Retrier(store, traffic)
    client = _client_for(store, retrier)
    if store.keep is not None:
        return KeepingBackend(client, retrier, traffic, store.keep)
    return RemoteBackend(client, retrier, traffic)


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
