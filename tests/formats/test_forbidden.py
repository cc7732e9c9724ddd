"""A store that forbids a sidecar has not said that there is none."""

import numpy as np
import pytest

import streamtok as st
from tests.formats import writers as w
from tests.formats.checks import assert_holds, assert_refused
from tests.support.fault_proxy import FaultProxy
from tests.support.http_server import HttpServer

DOCS = w.documents()
MASK = w.joined(DOCS) % 2


def denying(status, endings):
    """Deny these names, or with none, all that are missing, as S3 does to who may not list."""

    def tamper(request, *reply):
        is_denied = request.path.endswith(endings) if endings else reply[0] == 404
        return (status, {"Content-Length": 0}, b"") if is_denied else reply

    return tamper


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize(
    ("name", "sidecar", "argument"),
    [
        ("a.ds", "a.ds.loss", "mask"),
        ("a.ds", "a.ds.index", "document_index"),
        ("b.bin", "b.idx", "document_index"),
        ("input_ids.npy", "label_mask.npy", "mask"),
        ("input_ids.npy", "input_ids.csv.gz", "document_index"),
    ],
)
def test_a_forbidden_mask_or_index_is_an_error(tmp_path, status, name, sidecar, argument):
    w.datatrove(tmp_path / "a.ds", DOCS, mask=MASK)
    w.megatron(tmp_path / "b", DOCS)
    w.dolma(tmp_path / "input_ids.npy", DOCS)
    MASK.astype(np.uint8).tofile(tmp_path / "label_mask.npy")
    with HttpServer(tmp_path, tamper=denying(status, (sidecar,))) as server:
        url = f"{server.endpoint}/{name}"
        assert_refused(url, f"{sidecar} beside|dtype cannot be known")
        assert_refused(url, f"{sidecar} beside.*open_corpus {argument}=False\\.", dtype="uint16")
        assert st.open_corpus(url, dtype="uint16", **{argument: False}).num_tokens == len(MASK)


def test_denial_of_what_could_add_nothing_is_no_error(tmp_path):
    w.llmc(tmp_path / "a.bin", DOCS)
    w.megatron(tmp_path / "b", DOCS)
    w.dolma(tmp_path / "input_ids.npy", DOCS)
    MASK.astype(np.uint8).tofile(tmp_path / "labels_mask.npy")  # The second name to be tried.
    st.write(tmp_path, DOCS, dtype="uint16")
    with HttpServer(tmp_path, tamper=denying(403, ())) as server:
        assert_holds(f"{server.endpoint}/a.bin", DOCS, indexed=False)
        assert_holds(f"{server.endpoint}/b.bin", DOCS)
        assert_holds(f"{server.endpoint}/input_ids.npy", DOCS, mask=MASK)
        assert_holds(f"{server.endpoint}/train_00000.bin", DOCS)


def test_a_bucket_that_may_not_be_listed_needs_the_same_word(tmp_path, s3):
    url = s3.upload(w.datatrove(tmp_path / "a.ds", DOCS, mask=MASK).parent)
    with FaultProxy(s3.endpoint, only=r"list-type|\.loss", forbid=1) as proxy:
        options = s3.storage_options | {"endpoint_url": proxy.endpoint}
        assert_refused(f"{url}/a.ds", "mask=False", storage_options=options)
        assert st.open_corpus(f"{url}/a.ds", mask=False, storage_options=options).num_documents
