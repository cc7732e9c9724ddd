"""S3: botocore lists, and addresses and signs the reads that we send on our own connections.

A call through botocore costs several times what the rest of a read does. So for reads it is asked
only for a request with a blank in place of the key, and stopped before it sends that. We fill the
blank in, and its signer signs once for each file, since a signature need not cover the range.
"""

import asyncio
import json
import os
import re
import time
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote, urlsplit

import anyio
import botocore.config
import botocore.loaders
import botocore.session
import certifi
import fsspec.config
from botocore import exceptions as boto
from botocore.awsrequest import AWSRequest

from streamtok.concurrency import in_thread
from streamtok.storage.failures import StatusError, TransientError, as_status
from streamtok.storage.files import File, Store, Traffic, is_skipped_folder
from streamtok.storage.options import options_for
from streamtok.storage.remote.backend import RemoteBackend
from streamtok.storage.remote.http import Passes, checked_range
from streamtok.storage.remote.ranges import Origin, proxy_for
from streamtok.storage.remote.retry import CALL_S, LOGGING_IN_S, excused

Template = tuple[Origin, Callable[[str, str], tuple[str, dict[str, str]]]]
"""Where reads go, and what makes their path and headers of a key and any ETag to insist on."""

_CALLS_AT_ONCE = 64
_CLIENT_ARGUMENTS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "endpoint_url",
    "use_ssl": "use_ssl",
}
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")
_WRONG_REGION_OR_KEYS = (301, 302, 307, 400, 401, 403)
_KNOWN_OPTIONS = {
    *_CLIENT_ARGUMENTS,
    *("anon", "profile", "requester_pays", "local_expiry_check", "client_kwargs", "config_kwargs"),
    "s3_additional_kwargs",
    # These change nothing that we do.
    *("default_block_size", "default_cache_type", "default_fill_cache", "max_concurrency"),
    *("fixed_upload_size", "use_listings_cache", "listings_expiry_time", "skip_instance_cache"),
    *("cache_regions", "version_aware"),
}
_CONFIG_FOR_S3FS = {"client_cert", "proxies_config", "connector_args", "http_session_cls"}
_LOG_IN_AGAIN_AFTER_S = 60
_BLANK = "streamtok-blank"
_MISTAKES = (
    *(boto.ProfileNotFound, boto.ParamValidationError, boto.MissingDependencyException),
    *(boto.BaseEndpointResolverError, boto.EndpointProviderError, TypeError),
)


class S3Backend(RemoteBackend):
    def __init__(self, store: Store, traffic: Traffic) -> None:
        super().__init__(store, traffic)
        options = _options_of(store)
        self._has_if_match = not options.get("local_expiry_check")
        self._account = _account_for(options)
        self._templates = Passes[Template]()
        self._threads = anyio.CapacityLimiter(_CALLS_AT_ONCE)
        self._logging_in = asyncio.Lock()

    async def _stat(self, path: str) -> File | None:
        bucket, _, key = path.partition("/")
        if not key:
            return None
        head = await self._call(partial(self._account.call, "HeadObject", Bucket=bucket, Key=key))
        return File(self._store, path, head["ContentLength"], head.get("ETag", "").strip('"'))

    async def _list(self, folder: str, *, recursive: bool, prefix: str) -> list[File]:
        bucket, _, start = f"{folder}/{prefix}".partition("/")
        # A directory bucket takes only a prefix that is a whole folder.
        asked = start[: start.rfind("/") + 1] if bucket.endswith(_DIRECTORY_BUCKETS) else start
        query = {"Bucket": bucket, "Prefix": asked} | ({} if recursive else {"Delimiter": "/"})
        files = []
        while True:
            page = await self._retrier.run(partial(self._page, query), folder)
            for entry in page.get("Contents", ()):
                key, etag = entry["Key"], entry.get("ETag", "").strip('"')
                *folders, name = key[len(start) - len(prefix) :].split("/")
                # A key that ends in "/" stands for a folder.
                if name and key.startswith(start) and not any(map(is_skipped_folder, folders)):
                    files.append(File(self._store, f"{bucket}/{key}", entry["Size"], etag))
            if page.get("IsTruncated") is False:
                return files
            query["ContinuationToken"] = page["NextContinuationToken"]

    async def _read(self, file: File, span: range) -> memoryview:
        bucket, _, key = file.path.partition("/")
        etag = file.version if self._has_if_match else ""
        template = await self._templates.fresh(bucket, partial(self._template, bucket))
        for _ in range(2):
            origin, sign = template
            reply = await self._pool.get(origin, *sign(key, etag), span)
            if reply.status not in _WRONG_REGION_OR_KEYS:
                return checked_range(file, span, reply)
            renew = partial(self._template, bucket, refused_key=key)
            template = await self._templates.fresh(bucket, renew, refused=template)
        raise TransientError(f"HTTP {reply.status}, though botocore can read the file")

    async def _disconnect(self) -> None:
        self._account.hang_up()

    async def _page(self, query: Mapping[str, str]) -> Any:
        page = await self._call(partial(self._account.call, "ListObjectsV2", **query))
        # An empty or foreign reply would pass for a listing with nothing in it.
        if page.get("IsTruncated") is not False and not page.get("NextContinuationToken"):
            raise TransientError("a page of the listing was incomplete")
        return page

    async def _template(self, bucket: str, refused_key: str = "") -> Any:
        return await self._call(partial(self._account.template, bucket, refused_key), LOGGING_IN_S)

    async def _call(self, work: Callable[[], Any], allowed_s: float = CALL_S) -> Any:
        with excused(LOGGING_IN_S):
            async with self._logging_in:
                await in_thread(self._account.log_in)
        with excused(allowed_s):
            return await in_thread(work, self._threads)


def needs_s3fs(store: Store) -> bool:
    """Whether a setting is one that only s3fs's own connections can honour, or a misspelt one."""
    config = (options := _options_of(store)).get("config_kwargs", {})
    return bool(options.keys() - _KNOWN_OPTIONS or config.keys() & _CONFIG_FOR_S3FS)


def _options_of(store: Store) -> dict[str, Any]:
    standing = fsspec.config.conf
    given = {**standing.get("s3", {}), **standing.get("s3a", {}), **options_for(store)}
    return {name: value for name, value in given.items() if value not in (None, "")}


class _Models(botocore.loaders.Loader):  # type: ignore[misc]
    """Loads botocore's descriptions of services, which is most of the time that a client takes."""

    def list_available_services(self, type_name: str) -> list[str]:
        return os.listdir(self.BUILTIN_DATA_PATH)  # Without looking into hundreds of folders.


class _ModelFiles(botocore.loaders.JSONFileLoader):  # type: ignore[misc]
    def _load_file(self, path: str, open_method: Any) -> Any:
        if not os.path.isfile(path):
            return None
        with open_method(path, "rb") as file:
            return json.load(file)  # Its own ordered dicts take twice as long.


_MODELS = _Models(file_loader=_ModelFiles())


class Account:
    """One botocore client, which all sessions with the same settings share. Its methods block."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._client: Any = None
        self._refused_at = 0.0
        self._keys: tuple[str, ...] | None = None

    def log_in(self, *, afresh: bool = False) -> None:
        """Find the keys, or renew them. Once they have been found, a failure to do so may pass."""
        try:
            if self._client is None or afresh:
                self._make_client()
            self._keys = self._credentials.get_frozen_credentials() if self._credentials else ()
        except Exception as error:
            # Its text may be whatever a credential process or service printed, so it is left out.
            reason = f"the credentials or settings could not be fetched ({type(error).__name__})"
            is_network = isinstance(error, boto.ConnectionError | boto.HTTPClientError)
            if self._keys is not None or is_network:
                raise TransientError(reason) from None
            if isinstance(error, boto.NoCredentialsError):
                raise
            is_mistake = isinstance(error, _MISTAKES) or type(error) is ValueError
            raise ValueError(str(error) if is_mistake else reason) from None

    def call(self, operation: str, **arguments: Any) -> Any:
        """Call S3. botocore follows a redirect to the bucket's region, and remembers it."""
        client = self._client
        payer = {"RequestPayer": "requester"} if self._options.get("requester_pays") else {}
        standing = self._options.get("s3_additional_kwargs", {}) | payer
        takes = client.meta.service_model.operation_model(operation).input_shape.members
        arguments |= {name: standing[name] for name in standing.keys() & takes}
        try:
            return getattr(client, botocore.xform_name(operation))(**arguments)
        except boto.ClientError as error:
            refusal = self._without_keys(error)
        except boto.CredentialRetrievalError:  # As in `log_in`, its text is left out.
            raise TransientError("the credentials could not be renewed") from None
        except _MISTAKES as error:
            raise ValueError(str(error)) from None
        if refusal.status not in (400, 401, 403):
            raise refusal
        # Not after every refusal: without the right to list, each missing sidecar is one.
        if time.time() - self._refused_at >= _LOG_IN_AGAIN_AFTER_S:
            self.log_in(afresh=True)
            self._refused_at = time.time()
        if self._client is client:
            raise refusal
        return self.call(operation, **arguments)

    def template(self, bucket: str, refused_key: str = "") -> Template:
        if refused_key:  # botocore finds the region or new keys, or else S3's reason.
            reply = self.call("GetObject", Bucket=bucket, Key=refused_key, Range="bytes=0-0")
            reply["Body"].close()
        try:
            self.call("GetObject", Bucket=bucket, Key=_BLANK)
        except _Stopped as stopped:
            request, signer = stopped.args
        scheme, host, *_ = urlsplit(request.url)
        # Spelt as the signature has it.
        host = host.rpartition("@")[2].lower().removesuffix(":443" if scheme == "https" else ":80")
        root = f"{scheme}://{host}"
        origin = Origin(root, self._trust, proxy_for(root, self._client.meta.config.proxies))
        return origin, lru_cache(4096)(partial(_sign, request, signer))

    def hang_up(self) -> None:
        if self._client is not None:
            self._client.close()  # Only its connections.

    def _make_client(self) -> None:
        options = self._options
        given = {new: options[old] for old, new in _CLIENT_ARGUMENTS.items() if old in options}
        arguments = options.get("client_kwargs", {}) | given
        config = {
            **options.get("config_kwargs", {}),
            "max_pool_connections": _CALLS_AT_ONCE,
            "retries": {"total_max_attempts": 1, "mode": "standard"},  # Ours come on top.
            "response_checksum_validation": "when_required",  # A range has no checksum.
            **({"signature_version": botocore.UNSIGNED} if options.get("anon") else {}),
        }
        session = botocore.session.Session(profile=options.get("profile"))
        session.register_component("data_loader", _MODELS)
        # Parsing each object's date would make a long listing slow.
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        if arguments.get("aws_access_key_id"):
            names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
            session.set_credentials(*map(arguments.get, names))
        if region := arguments.get("region_name"):  # Roles are assumed there too.
            session.set_config_variable("region", region)
        is_signed = config.get("signature_version") is not botocore.UNSIGNED
        if (credentials := is_signed and session.get_credentials()) is None:
            raise boto.NoCredentialsError()
        client = session.create_client("s3", config=botocore.config.Config(**config), **arguments)
        client.meta.events.register_last("before-sign.s3", _stop_if_blank)
        if (trust := arguments.get("verify")) is None:
            trust = session.get_config_variable("ca_bundle") or os.getenv("REQUESTS_CA_BUNDLE")
        # As botocore does: a slim container may have no authorities of its own.
        self._trust = certifi.where() if trust in (None, "", True) else trust and str(trust)
        self._client, self._credentials = client, credentials

    def _without_keys(self, error: Any) -> StatusError:
        reply, message = as_status(error), error.response.get("Error", {}).get("Message") or ""
        assert reply is not None
        for key in sorted(filter(None, self._keys or ()), key=len, reverse=True):
            message = message.replace(key, "***")  # A store may quote what it was sent.
        return StatusError(reply.status, reply.headers, reply.code, message)


_accounts: dict[str, Account] = {}


def _account_for(options: Mapping[str, Any]) -> Account:
    settings = [item for item in os.environ.items() if re.search("(?i)^AWS_|_PROXY$|_CA_", item[0])]
    key = repr((options, settings, os.getpid()))  # A forked client may hold a lock for ever.
    if len(_accounts) >= 16 and key not in _accounts:
        _accounts.clear()
    return _accounts.setdefault(key, Account(options))


def _sign(blank: Any, signer: Any, key: str, etag: str) -> tuple[str, dict[str, str]]:
    headers = {name: value for name, value in blank.headers.items() if "x-amz-" in name.lower()}
    request = AWSRequest("GET", blank.url.replace(_BLANK, quote(key)), headers)
    request.auth_path = blank.auth_path and blank.auth_path.replace(_BLANK, quote(key))
    request.context = dict(blank.context)
    if signer is not None:
        signer.add_auth(request)
    headers = {name.lower(): value for name, value in request.headers.items()}
    condition = {"if-match": f'"{etag}"'} if etag else {}
    return f"/{request.url.split('/', 3)[3]}", headers | condition


class _Stopped(Exception):
    """Carries a request and its signer out of botocore."""


def _stop_if_blank(request: Any, request_signer: Any, signature_version: Any, **usual: Any) -> None:
    if _BLANK not in request.url:
        return
    if signature_version is botocore.UNSIGNED:
        raise _Stopped(request, None)
    signing = request.context.get("signing", {})
    signer = request_signer.get_auth_instance(
        signing.get("signing_name") or usual["signing_name"],
        signing.get("region") or usual["region_name"],
        signature_version,
        # S3 Express has keys of its own for each bucket.
        **{name: signing[name] for name in ("identity_cache", "cache_key") if name in signing},
    )
    raise _Stopped(request, signer)
