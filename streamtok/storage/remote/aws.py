"""Where a bucket is and whose keys sign for it, worked out once for each process.

Keys that are stated outright are used as they are. botocore, which takes longer to import than a
corpus takes to open, is asked only when the answer may lie in a profile, a role or a config file.
"""

import contextlib
import functools
import hashlib
import hmac
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from streamtok.storage.files import Store
from streamtok.storage.options import options_for
from streamtok.storage.remote.connections import Origin, proxy_for
from streamtok.storage.remote.failures import NoCredentialsError, TransientError

_KEYS_FRESH_S = 60  # botocore renews keys at least ten minutes before they expire.
_MOST_ACCOUNTS = 32
_EMPTY_SHA256 = hashlib.sha256().hexdigest()
_KEY_NAMES = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
# Any setting outside these is left to s3fs, with all of the store's requests.
_OPTIONS = {
    *("anon", "key", "secret", "token", "profile", "endpoint_url", "requester_pays"),
    *("local_expiry_check", "client_kwargs", "config_kwargs", "default_block_size"),
    *("default_cache_type", "default_fill_cache", "max_concurrency", "fixed_upload_size"),
    *("use_listings_cache", "listings_expiry_time", "skip_instance_cache", "cache_regions"),
    "s3_additional_kwargs",
}
_FOR_WRITES = {"ACL", "ServerSideEncryption", "SSEKMSKeyId", "BucketKeyEnabled", "StorageClass"}
_CLIENT_OPTIONS = {"endpoint_url", "region_name", "verify", *_KEY_NAMES}
_CONFIG_OPTIONS = {
    *("region_name", "s3", "max_pool_connections", "retries", "connect_timeout", "read_timeout"),
    *("request_checksum_calculation", "response_checksum_validation"),
}
_UNUSUAL_VARIABLES = re.compile(r"AWS_(\w*PROFILE|USE_|IGNORE_|SECURITY_TOKEN|CREDENTIAL_EXP)")
_USUAL_REGION = re.compile(r"(af|ap|ca|eu|il|me|mx|sa|us|us-gov)-(?!iso)[a-z]+-\d+")
_AWS_HOST = re.compile(r"s3(-fips)?(\.[a-z0-9-]+){0,2}\.amazonaws\.com(\.cn)?")
_HOST_LABEL = re.compile(r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")


class Page(NamedTuple):
    """One page of a listing."""

    objects: list[tuple[str, int, str]]
    """The key, the size and the ETag of each."""
    is_truncated: bool | None
    next_token: str | None


@dataclass(frozen=True)
class Keys:
    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)
    token: str | None = field(repr=False)


@dataclass(frozen=True, eq=False)
class Route:
    """How to address one bucket."""

    origin: Origin
    path: str
    region: str


class Account:
    """What sessions with the same settings share. It holds no connection.

    `renew` and `find_route` may block. Two threads that call them at once only repeat work.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.has_worked = False
        self.keys: Keys | None = None
        self.routes: dict[str, Route] = {}
        self._client = {
            k: v for k, v in (options.get("client_kwargs") or {}).items() if v is not None
        }
        self._config = dict(options.get("config_kwargs") or {})
        if self._config.get("signature_version") == "s3v4":
            del self._config["signature_version"]
        self.is_ordinary = (
            {name for name, value in options.items() if value is not None} <= _OPTIONS
            and self._client.keys() <= _CLIENT_OPTIONS
            and self._config.keys() <= _CONFIG_OPTIONS
            and set(self._config.get("s3") or ()) <= {"addressing_style"}
            and set(options.get("s3_additional_kwargs") or ()) <= _FOR_WRITES
        )
        self._fresh_until = 0.0
        self._session: tuple[int, Any] | None = None

    @property
    def needs_keys(self) -> bool:
        # The wall clock, which unlike the monotonic one runs on while the machine sleeps.
        return not self.options.get("anon") and time.time() >= self._fresh_until

    def renew(self, *, from_scratch: bool = False) -> None:
        """Bring `keys` up to date. `from_scratch` reads files and asks services again."""
        if from_scratch:
            self._session = None
        self.keys = self._stated_keys() or self._ask_botocore(self._found_keys)
        self._fresh_until = time.time() + _KEYS_FRESH_S

    def find_route(self, bucket: str, region: str | None = None) -> None:
        """Add `bucket` to `routes`, in the configured region unless another is given."""
        region = region or self._client.get("region_name") or self._config.get("region_name")
        endpoint = self.options.get("endpoint_url") or self._client.get("endpoint_url")
        style = (self._config.get("s3") or {}).get("addressing_style")
        bundle = _variable("AWS_CA_BUNDLE")
        region = region or _variable("AWS_DEFAULT_REGION")
        named = endpoint or _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        if self._is_configured() or not (named or _USUAL_REGION.fullmatch(region or "us-east-1")):
            ask = functools.partial(self._configured_endpoint, endpoint, region)
            endpoint, region, style, bundle = self._ask_botocore(ask)
        else:
            region = region or "us-east-1"
            endpoint = named or f"https://s3.{region}.amazonaws.com"
        scheme, host, path, _, _ = urlsplit(endpoint)
        if scheme not in ("http", "https") or not host:
            raise ValueError("the endpoint must start with http:// or https://")
        host = host.rpartition("@")[2].removesuffix(":443" if scheme == "https" else ":80")
        path = path.rstrip("/")
        is_virtual = style == "virtual" or (style != "path" and _AWS_HOST.fullmatch(host))
        if is_virtual and _HOST_LABEL.fullmatch(bucket) and re.search("[a-z]", host):
            host = f"{bucket}.{host}"
        else:
            path = f"{path}/{bucket}"
        trust = self._client.get("verify")
        if trust is None:
            trust = bundle or _variable("REQUESTS_CA_BUNDLE") or True
        if trust is True and scheme == "https":
            import certifi  # As botocore does: a slim container may have no authorities of its own.

            trust = certifi.where()
        url = f"{scheme}://{host}"
        origin = Origin(url, trust if isinstance(trust, bool) else str(trust), proxy_for(url))
        self.routes[bucket] = Route(origin, path, region)

    def explain(self, error: Exception) -> Exception:
        """Recast an error of botocore's. Once a store has worked, a failed lookup may pass."""
        from botocore import exceptions as boto

        if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError):
            reason = "no credentials were found"
            return TransientError(reason) if self.has_worked else NoCredentialsError(reason)
        if isinstance(error, boto.ProfileNotFound | boto.ParamValidationError | TypeError):
            return ValueError(str(error))
        # Its text may be whatever a credential process or service printed, so it is left out.
        reason = f"the credentials or settings could not be fetched ({type(error).__name__})"
        return TransientError(reason) if self.has_worked else ValueError(reason)

    def _stated_keys(self) -> Keys | None:
        names = zip(("key", "secret", "token"), _KEY_NAMES, strict=True)
        key, secret, token = (self.options.get(a) or self._client.get(b) for a, b in names)
        if bool(key) != bool(secret):
            raise NoCredentialsError("no credentials were found, only half of a key and secret")
        if not key and not self.options.get("profile") and not _has_unusual_variables():
            key, secret, token = (_variable(name.upper()) for name in _KEY_NAMES)
        return Keys(key, secret, token) if key and secret else None

    def _is_configured(self) -> bool:
        return bool(self.options.get("profile") or _has_unusual_variables() or _config_file()[0])

    def _ask_botocore(self, question: Callable[[Any], Any]) -> Any:
        import botocore.session

        try:
            # A session that a fork copied may hold a lock for ever.
            if (held := self._session) is None or held[0] != os.getpid():
                session = botocore.session.Session(profile=self.options.get("profile"))
                held = self._session = os.getpid(), session
            return question(held[1])
        except Exception as error:
            self._session = None  # It would remember having found nothing.
            raise self.explain(error) from None

    def _found_keys(self, session: Any) -> Keys:
        from botocore import exceptions as boto

        if (found := session.get_credentials()) is None:
            raise boto.NoCredentialsError()
        frozen = found.get_frozen_credentials()
        return Keys(frozen.access_key, frozen.secret_key, frozen.token)

    def _configured_endpoint(self, endpoint: str | None, region: str | None, session: Any) -> Any:
        import botocore.config

        config = botocore.config.Config(
            s3=self._config.get("s3"), signature_version=botocore.UNSIGNED
        )
        client = session.create_client("s3", region, endpoint_url=endpoint, config=config)
        with contextlib.closing(client):
            meta, bundle = client.meta, session.get_config_variable("ca_bundle")
            region = "us-east-1" if meta.region_name in (None, "aws-global") else meta.region_name
            return meta.endpoint_url, region, (meta.config.s3 or {}).get("addressing_style"), bundle


_accounts: dict[str, Account] = {}


def account_for(store: Store) -> Account:
    """Return the account for a store's options and the environment as it is now."""
    options = _fsspec_defaults() | options_for(store)
    variables = [
        item for item in os.environ.items() if re.search("(?i)^AWS_|_PROXY$|_CA_", item[0])
    ]
    name = repr((options, variables, _config_file()))
    if len(_accounts) >= _MOST_ACCOUNTS and name not in _accounts:
        _accounts.clear()
    return _accounts.setdefault(name, Account(options))


def signed_headers(
    keys: Keys | None, route: Route, method: str, target: str, requester_pays: bool
) -> dict[str, str]:
    """Return the headers of AWS Signature Version 4. The target's query must be sorted."""
    # A signature is good for minutes and does not cover the range, so a file's reads share one.
    return _signed_headers(keys, route, method, target, requester_pays, int(time.time()) // 30 * 30)


@functools.lru_cache(maxsize=2048)
def _signed_headers(
    keys: Keys | None, route: Route, method: str, target: str, requester_pays: bool, time_s: int
) -> dict[str, str]:
    signed = {"x-amz-request-payer": "requester"} if requester_pays else {}
    if keys is None:
        return signed
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(time_s))
    scope = f"{now[:8]}/{route.region}/s3/aws4_request"
    signed["host"] = route.origin.url.partition("//")[2]
    signed["x-amz-content-sha256"], signed["x-amz-date"] = _EMPTY_SHA256, now
    if keys.token:
        signed["x-amz-security-token"] = keys.token
    names = sorted(signed)
    path, _, query = target.partition("?")
    fields, listed = "".join([f"{name}:{signed[name]}\n" for name in names]), ";".join(names)
    request = f"{method}\n{path}\n{query}\n{fields}\n{listed}\n{_EMPTY_SHA256}"
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    signature = _signer(keys.secret_key, scope).copy()
    signature.update(text.encode())
    signed["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{scope}, SignedHeaders={listed}, "
        f"Signature={signature.hexdigest()}"
    )
    return signed


@functools.lru_cache(maxsize=_MOST_ACCOUNTS)
def _signer(secret: str, scope: str) -> hmac.HMAC:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _has_unusual_variables() -> bool:
    return any(map(_UNUSUAL_VARIABLES.match, os.environ))


def _config_file() -> tuple[int, int]:
    """Return the size and the time of AWS's config file, or zeros."""
    path = os.path.expanduser(os.path.expandvars(_variable("AWS_CONFIG_FILE") or "~/.aws/config"))
    try:
        status = os.stat(path)
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns if status.st_size else 0


def _fsspec_defaults() -> dict[str, Any]:
    """Return what fsspec's own files and variables say about S3, importing it only if they may."""
    may_say = "fsspec" in sys.modules or any(name.startswith("FSSPEC_") for name in os.environ)
    if not may_say and not os.path.isdir(os.path.expanduser("~/.config/fsspec")):
        return {}
    from fsspec.config import conf

    return {**conf.get("s3", {}), **conf.get("s3a", {})}
