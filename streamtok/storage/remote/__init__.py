"""Stores across a network: S3, HTTP, other clouds and any fsspec filesystem.

A client (`s3`, `http`, `clouds`, `generic`) makes single requests and checks the replies. `backend`
does the rest for all of them: ordering, concurrency, hedging and retries.
"""

from streamtok.storage.files import Backend, Store, Traffic
from streamtok.storage.remote.backend import Client, RemoteBackend
from streamtok.storage.remote.clouds import CLIENTS
from streamtok.storage.remote.generic import GenericClient
from streamtok.storage.remote.http import HttpClient
from streamtok.storage.remote.keeping import KeepingBackend
from streamtok.storage.remote.retry import Retrier
from streamtok.storage.remote.s3 import S3Client

__all__ = ["connect"]


async def connect(store: Store, traffic: Traffic) -> Backend:
    """Return a backend for `store`, for use on the running event loop only."""
    retrier = Retrier(store, traffic)
    client: Client
    if store.is_http:
        client = HttpClient(store)
    elif store.is_s3:
        client = S3Client(store, retrier)
    else:
        client = CLIENTS.get(store.protocol, GenericClient)(store, retrier)
    if store.keep is not None:
        return KeepingBackend(client, retrier, traffic, store.keep)
    return RemoteBackend(client, retrier, traffic)
