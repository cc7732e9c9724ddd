"""Where an S3 bucket is, and how to sign for it. botocore decides both. Every call here blocks.

A call through botocore costs several times what the rest of a read does. So for reads it is asked
only for a request with a blank in place of the key, and stopped before it sends that. We fill the
blank in, and its signer signs once for each file, since a signature need not cover the range.
"""

import functools
import json
import os
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import botocore.config
import botocore.loaders
import botocore.session
import certifi
from botocore import exceptions as boto
from botocore.awsrequest import AWSRequest

from streamtok.storage.patience import TransientError
from streamtok.storage.remote.connections import Origin, proxy_for
from streamtok.storage.remote.failures import StatusError, as_status

CALLS_AT_ONCE = 64
CLIENT_ARGUMENTS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "endpoint_url",
    "use_ssl": "use_ssl",
}
_LOG_IN_AGAIN_AFTER_S = 60
_BLANK = "streamtok-blank"
_MISTAKES = (
    *(boto.ProfileNotFound, boto.ParamValidationError, boto.MissingDependencyException),
    *(boto.BaseEndpointResolverError, boto.EndpointProviderError, TypeError),
)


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
    """One botocore client, which all sessions with the same settings share."""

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

    def template(self, bucket: str, refused_key: str = "") -> "Template":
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
        sign = functools.lru_cache(4096)(functools.partial(_sign, request, signer))
        return Template(origin, sign, time.time())

    def hang_up(self) -> None:
        if self._client is not None:
            self._client.close()  # Only its connections.

    def _make_client(self) -> None:
        options = self._options
        given = {new: options[old] for old, new in CLIENT_ARGUMENTS.items() if old in options}
        arguments = options.get("client_kwargs", {}) | given
        config = {
            **options.get("config_kwargs", {}),
            "max_pool_connections": CALLS_AT_ONCE,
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


def account_for(options: Mapping[str, Any]) -> Account:
    settings = [item for item in os.environ.items() if re.search("(?i)^AWS_|_PROXY$|_CA_", item[0])]
    key = repr((options, settings, os.getpid()))  # A forked client may hold a lock for ever.
    if len(_accounts) >= 16 and key not in _accounts:
        _accounts.clear()
    return _accounts.setdefault(key, Account(options))


class Template(NamedTuple):
    """A read as botocore would send it, with a blank to fill in."""

    origin: Origin
    sign: Callable[[str, str], tuple[str, dict[str, str]]]
    """Takes a key and the ETag to insist on, if any. Returns the path and the headers."""
    made_at: float
    """By the wall clock, which unlike the monotonic one runs on while the machine sleeps."""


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
