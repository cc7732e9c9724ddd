import os

import pytest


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
