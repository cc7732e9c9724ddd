"""A manifest that matches its checksum, and yet misdescribes its files."""

from dataclasses import replace

import pytest

import streamtok as st
from streamtok.formats.layout import Manifest
from tests.formats.checks import assert_refused


@pytest.mark.parametrize(
    ("fields", "shard_fields"),
    [
        ({"dtype": "uint8"}, {}),
        ({"dtype": "float16"}, {}),
        ({"companions": {"../val": ""}}, {}),
        ({}, {"num_tokens": 4}),
        ({}, {"num_tokens": 1 << 40}),
        ({}, {"num_tokens": 5.0}),
        ({}, {"num_documents": 1}),
        ({}, {"num_documents": 1 << 40}),
        ({}, {"files": {}}),
        ({}, {"columns": [{"name": "id", "bytes": 1 << 40, "kinds": ["int"]}]}),
    ],
)
def test_counts_that_do_not_fit_the_files_are_refused(tmp_path, fields, shard_fields):
    st.write(tmp_path, [[1, 2, 3], [4, 5]], dtype="uint16")
    path = tmp_path / "train.streamtok.json"
    manifest = Manifest.decode("", path.read_bytes())
    shard = replace(manifest.shards[0], **shard_fields)
    path.write_bytes(replace(manifest, shards=(shard,), **fields).encode())
    assert_refused(tmp_path, "damaged or was edited")
