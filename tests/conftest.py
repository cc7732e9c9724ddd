"""Keeps every test away from the user's accounts, caches and cluster, and from other hosts."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

from streamtok.storage.remote import retry
from tests.support.loopback import confine
from tests.support.s3_server import ENVIRONMENT, S3Server, reserve_port

settings.register_profile("streamtok", derandomize=True, deadline=None, database=None)
settings.load_profile("streamtok")


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, reserve_port() as nowhere:
        for name in list(os.environ):
            is_rank = name.startswith(("RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_", "OMPI", "PMI"))
            if is_rank or name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        confine(patch)
        dead_end = f"127.0.0.1:{nowhere.getsockname()[1]}"  # For children, which are not confined.
        for name in ("AWS_ENDPOINT_URL", "HF_ENDPOINT"):
            patch.setenv(name, f"http://{dead_end}")
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            patch.setenv(name, dead_end)
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _steady_requests():
    """On a busy machine a reply may be seconds late, and asking again would upset any count.

    So nothing is hedged, and the clock that gives up on a request runs 25 times slower.
    """
    steady = {"_MOST_HEDGES": 0, "_LONGEST_TICK_S": retry._TICK_S / 25}
    real = {name: getattr(retry, name) for name in steady}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in steady.items():
            patch.setattr(retry, name, value)
        yield real


@pytest.fixture
def real_timing(_steady_requests, monkeypatch):
    """Hedge and give up as in use. The test must allow for any reply being late."""
    for name, value in _steady_requests.items():
        monkeypatch.setattr(retry, name, value)


@pytest.fixture(scope="session")
def s3(_isolated_environment):
    """One server for all tests. A test that kills a server starts an `S3Server` of its own."""
    with S3Server() as server:
        yield server


@pytest.fixture(scope="session")
def shared_fixtures():
    """Files written by other projects' own tools, kept beside the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "fixtures"
    if not folder.is_dir():
        pytest.skip("../shared/fixtures is absent")
    return folder
