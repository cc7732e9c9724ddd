"""Google Cloud Storage and Azure, through their own libraries.

Their retries are turned off: the first pause is seconds long, and ours come on top.
"""

import contextlib
import inspect
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

from streamtok.storage.patience import TransientError
from streamtok.storage.remote.generic import GenericClient


class GoogleClient(GenericClient):
    _is_reading = False

    def _make(self, options: Mapping[str, Any]) -> Any:
        # Not the class that fsspec names, which speaks gRPC. That does not survive a fork.
        from gcsfs.core import GCSFileSystem  # type: ignore[import-untyped]

        fs = GCSFileSystem(**options)
        fs._request = partial(inspect.unwrap(GCSFileSystem._request), fs)
        return fs

    async def _call(self, method: str, path: str, **arguments: Any) -> Any:
        self._is_reading |= method == "cat_file"
        try:
            return await super()._call(method, path, **arguments)
        except Exception as error:
            # These credentials have listed the file. gcsfs calls any failure to renew them a 401.
            if getattr(error, "code", 0) == 401 and self._is_reading and not self._store.left_out:
                raise TransientError("the credentials could not be renewed") from None
            raise


class AzureClient(GenericClient):
    def _make(self, options: Mapping[str, Any]) -> Any:
        fs = super()._make(options)
        with contextlib.suppress(AttributeError):
            fs.service_client._config.retry_policy.total_retries = 0
        # Its finalizers keep it alive until exit, and then print a traceback for want of a loop.
        for finalizer in [*weakref.finalize._registry]:  # type: ignore[attr-defined]
            if (pending := finalizer.peek()) and pending[0] is fs:
                finalizer.detach()
        return fs

    async def _close(self, fs: Any) -> None:
        await fs.service_client.close()
        if fs.sync_credential is not None:  # Only then is the credential not the user's own.
            await fs.credential.close()
