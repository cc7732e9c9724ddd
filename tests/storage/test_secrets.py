"""Keys, passwords and signatures stay out of pickles and messages."""

import base64
import copy
import io
import multiprocessing
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import streamtok as st
from streamtok.storage import File, Store, open_filesystem
from tests.storage.helpers import everything_shown, open_file, read
from tests.support.http_server import HttpServer
from tests.support.s3_server import KEY, SECRET

TOKENS = np.arange(4_000, dtype=np.uint16)


@pytest.fixture(params=["keys", "nested keys", "signature", "password", "header"])
def pipeline(request, tmp_path, monkeypatch):
    """A pipeline over a corpus with a manifest, which only `SECRET` gives access to."""
    st.write(tmp_path, np.split(TOKENS, 8), dtype="uint16", name="train")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)

    def guard(asked, *reply):
        login = base64.b64encode(f"me:{SECRET}".encode()).decode()
        may = SECRET in f"{asked.path}{asked.headers}" or login in str(asked.headers)
        return reply if may else (403, {"Content-Length": 0}, b"")

    with HttpServer(tmp_path, tamper=guard) as web:
        url, options = f"{web.endpoint}/{next(tmp_path.glob('*.bin')).name}", None
        if "keys" in request.param:
            s3 = request.getfixturevalue("s3")
            url, options = s3.upload(tmp_path), s3.storage_options
            if request.param == "nested keys":
                keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
                options = {"s3": {"client_kwargs": keys | {"endpoint_url": s3.endpoint}}}
        elif request.param == "header":
            options = {"https": {"headers": {"X-Entry": SECRET}}}
        else:
            signed = f"{url}?Expires=9&Signature={SECRET}"
            url = signed if request.param == "signature" else url.replace("//", f"//me:{SECRET}@")
        corpus = st.open_corpus(url, dtype="uint16", storage_options=options, patience_s=5)
        yield st.Pipeline(st.windows(corpus, 16), 4, output="numpy", shuffle=False)


def first_row(pipeline):
    with pipeline:
        return next(iter(pipeline))["inputs"][0].tolist()


def test_a_pickle_holds_no_secret_and_reading_from_it_says_so(pipeline):
    saved = io.BytesIO()
    torch.save({"hyper_parameters": {"data": pipeline}}, saved)
    assert KEY.encode() not in saved.getvalue() + pickle.dumps(pipeline)
    assert SECRET.startswith(KEY)
    twice = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(pipeline))))
    with pytest.raises(st.StorageError, match=r"pickle, which leaves out secrets.*open_corpus"):
        first_row(twice)
    assert first_row(pipeline) == list(range(16))


@pytest.mark.parametrize("pipeline", ["keys", "nested keys"], indirect=True)
def test_a_pickle_keeps_the_endpoint_and_takes_keys_from_the_environment(pipeline, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert first_row(pickle.loads(pickle.dumps(pipeline))) == list(range(16))


def test_a_copy_keeps_its_secrets(pipeline):
    assert first_row(copy.deepcopy(pipeline)) == list(range(16))


@pytest.mark.parametrize("pipeline", ["keys", "signature"], indirect=True)
def test_a_spawned_child_gets_the_secrets(pipeline):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(first_row, [pipeline]) == list(range(16))


@pytest.mark.parametrize(
    "options",
    [
        {"token": {"type": "service_account", "private_key": "hunter2"}},
        {"az": {"connection_string": "AccountKey=hunter2", "sas_token": "hunter2"}},
        {"account_key": b"hunter2", "client_secret": "hunter2", "password": "hunter2"},
        {"s3_additional_kwargs": {"SSECustomerKey": "hunter2"}},
        {"config_kwargs": {"proxies": {"https": "http://me:hunter2@proxy"}}},
        {"endpoint_url": "https://host/?sig=hunter2", "proxy": "me:hunter2@proxy:80"},
        {"auth": ("me", "hunter2"), "cookies": {"id": "hunter2"}},
        {"client_kwargs": {"headers": [("X-Entry", "hunter2")]}},
        {"login": io.StringIO("hunter2")},
        {"params": {"sig": "hunter2", "user": "hunter2"}},
        {"never_heard_of": "hunter2", "s3": {"client_kwargs": {"nor_this": "hunter2"}}},
        {"proxy": "http://me:a/hunter2@proxy", "endpoint_url": "https://hunter2@host"},
    ],
    ids=range(12),
)
def test_secrets_of_every_kind_of_store_are_left_out(options):
    file = File(Store("sftp", options), "me:hunter2@host/a.bin", 1, "")
    assert b"hunter2" not in pickle.dumps(file)


def test_what_is_no_secret_is_kept():
    options = {
        "s3": {"anon": True, "profile": "me@corp", "config_kwargs": {"signature_version": "s3v4"}},
        "gs": {"token": "anon", "project": "p"},
        "az": {"account_name": "mine"},
        "gcs": {"token": __file__},
        "hf": {"token": False, "endpoint": "https://hub:8080/mirror"},
        "headers": {"User-Agent": "me"},
        "client_kwargs": {"verify": Path("ca.pem"), "region_name": "auto"},
    }
    file = File(Store("https", options), "host/a@main/b.bin", 1, "")
    back = pickle.loads(pickle.dumps(file))
    assert (back.path, back.store.options, back.store.left_out) == (file.path, options, set())


def test_a_pickled_url_keeps_a_harmless_query_and_is_not_read_without_any_other(web):
    def unpickled(query):
        return pickle.loads(pickle.dumps(open_file(f"{web.endpoint}/a.bin?{query}")))

    assert len(read(unpickled("alt=media&generation=7"))) == 2_000
    assert web.requests[-1][0] == "/a.bin?alt=media&generation=7"
    # Another file of this size may well have the same time, and so the same ETag.
    for use in (read, lambda file: open_filesystem(file.store)):
        with pytest.raises(st.StorageError, match=r"another file.*pickle"):
            use(unpickled("generation=7&shard=7"))


@pytest.mark.parametrize("around", [" {}", "\ufeff{}\r\n", "\t{} \n"])
def test_white_space_around_a_url_is_ignored(web, around):
    assert open_file(around.format(f"{web.endpoint}/a.bin?sig=1")).path.endswith("/a.bin?sig=1")


SPOILT = {
    "missing": " http://{host}/b.bin?sig={secret}",
    "quoted": "'http://{host}/a.bin?sig={secret}'",
    "in brackets": "<http://me:{secret}@{host}/a.bin>",
    "one slash": "http:/me:{secret}@{host}/a.bin",
    "no scheme": "{host}/a.bin?sig={secret}",
    "no scheme, a password": "me:{secret}@{host}/a.bin",
    "a slash in the password": "http://me:{secret}/{secret}@{host}/a.bin",
    "a password that starts like a port": "http://127.0.0.1:{port}/{secret}@{host}/a.bin",
    "the same with a query": "http://127.0.0.1:{port}?{secret}@{host}/a.bin",
    "the same on another store": "memory://me:123/{secret}@b/a.bin",
    "an @ and a slash in the password": "http://me:a@{host}/{secret}@{host}/a.bin",
    "misspelt": "htps://{host}/a.bin?sig={secret}",
    "another store": "memory://b/a.bin?sv=1&sig={secret}",
    "a slash in an S3 key": "s3://me:12/{secret}@b/a.bin",
    "a slash in another store's password": "memory://me:a/{secret}@b/a.bin",
    "a slash and a misspelling": "htps://me:{secret}/{secret}@{host}/a.bin",
    "s3": "s3://me:{secret}@b/a.bin?X-Amz-Signature={secret}",
}


@pytest.mark.parametrize("kind", SPOILT)
def test_a_spoilt_url_is_not_echoed(web, caplog, kind):
    host = web.endpoint.removeprefix("http://")
    url = SPOILT[kind].format(host=host, port=web.server_port, secret="hunter22")
    with pytest.raises((st.StreamtokError, ValueError)) as error:
        st.open_corpus(url, dtype="uint16", patience_s=0.1)
    assert "hunter22" not in everything_shown(error.value, caplog)


def test_local_names_that_look_like_urls_still_open(tmp_path):
    folder = tmp_path / "https:" / "host"  # As wget leaves them.
    folder.mkdir(parents=True)
    for name in ("a.bin?download=something", "b.bin"):
        TOKENS.tofile(folder / name)
    assert open_file(folder / "a.bin?download=something").size == TOKENS.nbytes
    assert open_file(folder / "b*.bin").size == TOKENS.nbytes
