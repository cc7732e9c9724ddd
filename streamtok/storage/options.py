"""From a user's `storage_options` to the settings of one store, and to a plain filesystem."""

from typing import Any

from streamtok.errors import StorageError
from streamtok.storage.files import URL_QUERY, Store
from streamtok.storage.secrets import is_section

_ALIASES = ({"s3", "s3a"}, {"http", "https"}, {"gs", "gcs"}, {"az", "abfs", "abfss"})
_HTTP_OPTIONS = {"headers", "auth", "cookies", "ssl", "proxy"}


def open_filesystem(store: Store) -> Any:
    """Return an ordinary blocking fsspec filesystem, for writing and copying whole files.

    Address it with `f"{store.protocol}://{path}"`. It has fsspec's retries and errors, not ours,
    and must not be used across a fork.

    >>> open_filesystem(Store("memory")).exists("memory://nothing")
    False
    """
    fs = filesystem_class(store)(**options_for(store) | {"skip_instance_cache": True})
    if store.is_s3:
        # s3fs closes its client on whichever loop garbage collection interrupts, and fails noisily
        # if that is one of ours.
        close = fs.close_session
        fs.close_session = lambda loop, client: loop.call_soon_threadsafe(close, loop, client)
    return fs


def filesystem_class(store: Store) -> Any:
    import fsspec  # Local corpora never need it.

    try:
        return fsspec.get_filesystem_class(store.protocol)
    except ImportError as error:
        advice = str(error).rstrip(".")
    except ValueError:
        advice = "fsspec does not know it. Check the spelling, or install the package that adds it"
    raise StorageError(f"Cannot open {store.protocol}:// URLs: {advice}.")


def options_for(store: Store) -> dict[str, Any]:
    """Pick a store's options out of a dict that may also serve other protocols.

    >>> options = {"anon": True, "headers": {"X-Key": "k"}, "gs": {"token": "anon"}}
    >>> options_for(Store("s3", options)), options_for(Store("https", options))
    ({'anon': True}, {'headers': {'X-Key': 'k'}})
    """
    if URL_QUERY in store.left_out:  # Checked here, where every way to a store begins.
        raise store.with_note(StorageError("Without its query, a URL may name another file."))
    sections = {name: value for name, value in store.options.items() if is_section(name, value)}
    options = {name: value for name, value in store.options.items() if name not in sections}
    for protocol in next((same for same in _ALIASES if store.protocol in same), {store.protocol}):
        options |= sections.get(protocol, {})
    if store.is_http:
        options = {**(options.get("client_kwargs") or {}), **options}
        return {name: value for name, value in options.items() if name in _HTTP_OPTIONS}
    if store.is_s3:
        return {name: value for name, value in options.items() if name not in _HTTP_OPTIONS}
    return options
