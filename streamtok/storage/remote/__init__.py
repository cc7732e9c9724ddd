"""Stores across a network: S3, HTTP, other clouds and any fsspec filesystem.

`s3`, `http`, `clouds` and `generic` make single requests and check the replies. `backend` and
`retry` do the rest for all of them: ordering, concurrency, hedging and retries.
"""

from streamtok.storage.files import Backend, Store, Traffic
from streamtok.storage.remote.clouds import AzureBackend, GoogleBackend, HubBackend
from streamtok.storage.remote.generic import GenericBackend
from streamtok.storage.remote.http import HttpBackend

_BACKENDS: dict[str, type[HttpBackend | GenericBackend]] = {
    **dict.fromkeys(("http", "https"), HttpBackend),
    **dict.fromkeys(("gs", "gcs"), GoogleBackend),
    **dict.fromkeys(("az", "abfs", "abfss"), AzureBackend),
    "hf": HubBackend,
}


def connect(store: Store, traffic: Traffic) -> Backend:
    """Return a backend for `store`, for use on the running event loop only."""
    if store.is_s3:
        from streamtok.storage.remote import s3  # botocore is slow to import.

        if not s3.needs_s3fs(store):
            return s3.S3Backend(store, traffic)
    return _BACKENDS.get(store.protocol, GenericBackend)(store, traffic)
