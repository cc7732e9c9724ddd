"""Where an S3 bucket is, and how to sign for it. botocore decides both, but sends no read.

A call through botocore costs several times what the rest of a read does. So it is asked twice a
minute for a request with a blank in place of the key, and stopped before it sends that. We fill
the blank in, and its signer signs once for each file, since a signature need not cover the range.
"""

import contextlib
import functools
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import botocore.config
import botocore.loaders
import botocore.session
import certifi
from botocore import exceptions as boto
from botocore.awsrequest import AWSRequest

from streamtok.storage.patience import TransientError
from streamtok.storage.remote.connections import Origin, proxy_for
from streamtok.storage.remote.failures import NoCredentialsError, as_status

_ROUTE_LIFE_S = 30  # S3 Express renews its keys 45 s before they expire, and the others sooner.
_RECONSIDER_EVERY_S = 60
_MOST_BUCKETS = 64
_BLANK = "streamtok-blank"
_CLIENT_ARGUMENTS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "endpoint_url",
    "use_ssl": "use_ssl",
}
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
_MISTAKES = (
    *(boto.ProfileNotFound, boto.ParamValidationError, boto.MissingDependencyException),
    *(boto.BaseEndpointResolverError, boto.EndpointProviderError, TypeError),
)
# Shared, because parsing these is most of the time that making a client takes.
_SERVICE_MODELS = botocore.loaders.create_loader(os.environ.get("AWS_DATA_PATH"))


@dataclass(frozen=True, eq=False)
class Template:
    """A request as botocore would send it, with a blank to fill in."""

    origin: Origin
    request: Any = field(repr=False)
    signer: Any = field(repr=False)
    """None for a public bucket."""


@dataclass(frozen=True, eq=False)
class Route:
    objects: Template
    """Its blank is a key."""
    listing: Template
    """Its blank is a prefix, which more of the query may follow."""
    good_until: float
    """By the wall clock, which unlike the monotonic one runs on while the machine sleeps."""


class Bucket:
    """What sessions with the same settings share. Threads that race here only repeat work."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.route: Route | None = None
        self.has_worked = False
        self._name = name
        self._options = options
        self._client: Any = None
        self._trust: Any = True
        self._reconsidered = -float("inf"), ""

    @property
    def may_reconsider(self) -> bool:
        """Not after every refusal: without the right to list, each missing sidecar is one."""
        at, surroundings = self._reconsidered
        return time.time() - at >= _RECONSIDER_EVERY_S or surroundings != _surroundings()

    def find_route(self, *, reconsider: bool = False) -> Route:
        """Renew `route`, blocking. `reconsider` looks for the keys and the region afresh."""
        try:
            now = time.time(), _surroundings()
            client = self._new_client() if reconsider or not self._client else self._client
            if reconsider:
                self._find_region(client)
            objects = self._template(client, "get_object", Key=_BLANK)
            listing = self._template(client, "list_objects_v2", Prefix=_BLANK)
        except Exception as error:
            raise self._explain(error) from None
        self._client, self.route = client, Route(objects, listing, time.time() + _ROUTE_LIFE_S)
        if reconsider:
            self._reconsidered = now
        return self.route

    def _new_client(self) -> Any:
        options = self._options
        given = {new: options[old] for old, new in _CLIENT_ARGUMENTS.items() if old in options}
        config = {
            "connect_timeout": 5,
            "read_timeout": 5,
            **options.get("config_kwargs", {}),
            "retries": {"total_max_attempts": 1, "mode": "standard"},  # Ours come on top.
            "response_checksum_validation": "when_required",  # A range has no checksum.
            **({"signature_version": botocore.UNSIGNED} if options.get("anon") else {}),
        }
        session = botocore.session.Session(profile=options.get("profile"))
        session.register_component("data_loader", _SERVICE_MODELS)
        arguments = options.get("client_kwargs", {}) | given
        client = session.create_client("s3", config=botocore.config.Config(**config), **arguments)
        client.meta.events.register_last("before-sign.s3", _stop_if_blank)
        bundle = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        self._trust = (bundle or True) if arguments.get("verify") is None else arguments["verify"]
        return client

    def _find_region(self, client: Any) -> None:
        """Let botocore follow S3's redirects once. It remembers where they led, refused or not."""
        try:
            with contextlib.closing(client):  # Only its connections.
                client.list_objects_v2(Bucket=self._name, MaxKeys=0)
        except boto.ClientError as error:
            if (reply := as_status(error)) and reply.may_pass:
                raise TransientError(str(reply)) from None

    def _template(self, client: Any, method: str, **blank: str) -> Template:
        payer = {"RequestPayer": "requester"} if self._options.get("requester_pays") else {}
        standing = self._options.get("s3_additional_kwargs", {}) | payer
        operation = client.meta.service_model.operation_model(
            client.meta.method_to_api_mapping[method]
        )
        known = {name: standing[name] for name in standing.keys() & operation.input_shape.members}
        try:
            getattr(client, method)(Bucket=self._name, **known, **blank)
        except _Stopped as stopped:
            request, signer = stopped.args
            return Template(
                _origin(request.url, self._trust, client.meta.config.proxies), request, signer
            )
        raise AssertionError("botocore sent a request that it was to stop")

    def _explain(self, error: Exception) -> Exception:
        """Recast an error of botocore's. Once a store has worked, a failed lookup may pass."""
        if isinstance(error, TransientError):
            return error
        if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError):
            reason = "no credentials were found"
            return TransientError(reason) if self.has_worked else NoCredentialsError(reason)
        if isinstance(error, _MISTAKES) or (type(error) is ValueError and not self.has_worked):
            return ValueError(str(error))
        # Its text may be whatever a credential process or service printed, so it is left out.
        reason = f"the credentials or settings could not be fetched ({type(error).__name__})"
        may_pass = self.has_worked or isinstance(error, boto.ConnectionError | boto.HTTPClientError)
        return TransientError(reason) if may_pass else ValueError(reason)


def needs_s3fs(options: Mapping[str, Any]) -> bool:
    """Whether a setting is one that only s3fs's own connections can honour, or a misspelt one."""
    return bool(
        options.keys() - _KNOWN_OPTIONS or _CONFIG_FOR_S3FS & {*options.get("config_kwargs", ())}
    )


_buckets: dict[str, Bucket] = {}


def bucket_for(name: str, options: Mapping[str, Any]) -> Bucket:
    """Return the bucket for these options, in the environment as it is now."""
    # A client that a fork copied may hold a lock for ever.
    key = repr((name, options, _surroundings(), os.getpid()))
    if len(_buckets) >= _MOST_BUCKETS and key not in _buckets:
        _buckets.clear()
    return _buckets.setdefault(key, Bucket(name, options))


@functools.lru_cache(maxsize=4096)
def signed(template: Template, method: str, filling: str) -> tuple[str, Mapping[str, str]]:
    """Return the path and query, and the headers. `filling` must be percent-encoded."""
    blank = template.request
    headers = {name.lower(): value for name, value in blank.headers.items()}
    headers = {name: value for name, value in headers.items() if name.startswith("x-amz-")}
    request = AWSRequest(method, blank.url.replace(_BLANK, filling), headers)
    request.auth_path = blank.auth_path and blank.auth_path.replace(_BLANK, filling)
    request.context = dict(blank.context)
    if template.signer is not None:
        template.signer.add_auth(request)
    target = f"/{request.url.split('/', 3)[3]}"
    return target, {name.lower(): value for name, value in request.headers.items()}


class _Stopped(Exception):
    """Carries a request and its signer out of botocore."""


def _stop_if_blank(
    request: Any, request_signer: Any, signature_version: Any, **defaults: Any
) -> None:
    if _BLANK not in request.url:
        return
    if signature_version is botocore.UNSIGNED:
        raise _Stopped(request, None)
    signing = request.context.get("signing", {})
    signer = request_signer.get_auth_instance(
        signing.get("signing_name") or defaults["signing_name"],
        signing.get("region") or defaults["region_name"],
        signature_version,
        # S3 Express has keys of its own for each bucket.
        **{name: signing[name] for name in ("identity_cache", "cache_key") if name in signing},
    )
    if signer.credentials is None:
        raise boto.NoCredentialsError()
    raise _Stopped(request, signer)


def _origin(url: str, trust: Any, proxies: Mapping[str, str] | None) -> Origin:
    scheme, host, *_ = urlsplit(url)
    # Spelt as the signature has it.
    host = host.rpartition("@")[2].lower().removesuffix(":443" if scheme == "https" else ":80")
    root = f"{scheme}://{host}"
    # As botocore does: a slim container may have no authorities of its own.
    trust = certifi.where() if trust is True else trust and str(trust)
    return Origin(root, trust, proxy_for(root, proxies))


def _surroundings() -> str:
    """Return text that changes when the variables or the files that botocore reads do."""
    names = [name for name in os.environ if re.search("(?i)^AWS_|_PROXY$|_CA_", name)]
    found: list[object] = [(name, os.environ.get(name)) for name in names]
    for variable, usual in (("CONFIG", "config"), ("SHARED_CREDENTIALS", "credentials")):
        path = os.environ.get(f"AWS_{variable}_FILE", f"~/.aws/{usual}")
        with contextlib.suppress(OSError):
            status = os.stat(os.path.expanduser(os.path.expandvars(path)))
            found.append((status.st_ino, status.st_size, status.st_size and status.st_mtime_ns))
    return repr(found)
