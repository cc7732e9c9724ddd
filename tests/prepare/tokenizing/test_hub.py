"""A job reads a repository of the Hub as it was when the job began."""

import logging

import streamtok as st
from tests.prepare.tokenizing.helpers import jsonl, texts_in
from tests.storage.helpers import cloud_at


def test_a_commit_made_during_a_job_is_not_read(save, out, monkeypatch):
    source = save("repo/a.jsonl", jsonl(["old"]))
    save("repo/README.md", b"A card.")

    def commit(record):  # The README is reported once the files are listed, before any is read.
        source.write_bytes(jsonl(["new"]))
        return True

    with cloud_at("hf", source.parent) as hub:
        monkeypatch.setattr(logging.getLogger("streamtok"), "filters", [commit])
        st.tokenize(hub.url, out, tokenizer="bytes", storage_options=hub.options(hub.endpoint))
    assert source.read_bytes() == jsonl(["new"])
    assert texts_in(out) == ["old"]
