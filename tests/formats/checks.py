"""What a corpus should hold, checked through its public face."""

import pickle

import numpy as np
import pytest

import streamtok as st
from streamtok.storage import with_session


def tokens_of(corpus):
    return corpus.read(0, corpus.num_tokens)


def mask_of(corpus):
    return with_session(lambda session: corpus.fetch(session, 0, corpus.num_tokens, "mask")) != 0


def assert_holds(source, docs, *, indexed=True, mask=None, mask_option=None, **options):
    """Open `source`, send it through a pickle, and compare it with `docs`, whole and in part."""
    corpus = pickle.loads(pickle.dumps(st.open_corpus(source, mask=mask_option, **options)))
    expected = np.concatenate(docs)
    np.testing.assert_array_equal(tokens_of(corpus), expected)
    start, stop = len(expected) // 3, 2 * len(expected) // 3
    np.testing.assert_array_equal(corpus.read(start, stop), expected[start:stop])
    assert corpus.num_documents == (len(docs) if indexed else None)
    if indexed:
        assert corpus.document_lengths().tolist() == [len(doc) for doc in docs]
    assert corpus.has_mask == (mask is not None)
    if mask is not None:
        np.testing.assert_array_equal(mask_of(corpus), mask)
    return corpus


def assert_refused(source, message, **options):
    with pytest.raises(st.StreamtokError, match=message):
        st.open_corpus(source, **options)
