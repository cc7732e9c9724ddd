import os

import pytest

from streamtok.prepare.writer import locks


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path):
    """A folder, and the options that reach it."""
    if request.param == "local":
        return str(tmp_path), {}
    s3 = request.getfixturevalue("s3")
    return s3.new_prefix(), {"storage_options": s3.storage_options}


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """No test cuts the power, and some write thousands of files."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def _no_waiting_for_a_lock(monkeypatch):
    monkeypatch.setattr(locks, "POLL_S", 0.002)


@pytest.fixture
def impatient(monkeypatch):
    """A writer that finds a lock held takes the holder for stalled at once."""
    monkeypatch.setattr(locks, "SILENT_S", 0.001)
