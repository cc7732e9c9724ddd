import numpy as np
import pytest

import streamtok as st
from tests.rows.reference import batches


def test_the_recorded_tokenizer_is_used_and_text_cannot_steer_a_terminal(tmp_path):
    st.tokenize([{"text": "a\x1b[2J\nlearnt | b"}], tmp_path, tokenizer="bytes")
    text = st.documents(st.open_corpus(tmp_path), 64).text(0)
    assert text == "       | a\nlearnt | \\x1b[2J\\nlearnt | b"


def test_a_pair_shows_both_sides_with_a_given_tokenizer_or_as_ids(tmp_path):
    sides = [([*b"Q?yes"], [0, 0, 1, 1, 1]), ([*b"Q?no"], [0, 0, 1, 1])]
    st.write(tmp_path, sides, dtype="uint8", pairs=True)
    rows = st.pairs(st.open_corpus(tmp_path), 8)
    assert rows.text(0, "bytes").splitlines() == [
        *("chosen:", "       | Q?", "learnt | yes"),
        *("rejected:", "       | Q?", "learnt | no"),
    ]
    assert rows.text(-1).splitlines()[-1] == "learnt | 110 111"


@pytest.mark.parametrize("separators", [{"eos_id": 2}, {"bos_id": 2}])
@pytest.mark.parametrize(
    "view",
    [
        lambda corpus: st.windows(corpus, 8),
        lambda corpus: st.windows(corpus, 8, document_masks=True)[1:],
        lambda corpus: st.documents(corpus, 8),
        lambda corpus: st.packed(corpus, 8),
        lambda corpus: st.mix({"b": st.windows(corpus, 8), "a": st.packed(corpus, 8)}, passes=2),
        lambda corpus: st.mix({"b": st.windows(corpus, 8), "a": st.packed(corpus, 8)})[2:7],
    ],
)
def test_what_is_marked_is_what_the_loss_covers(view, separators):
    tokens = np.arange(10, 50)
    tokens[[3, 6, 19, 23, 26, 39]] = 2
    rows = view(st.open_corpus(tokens, **separators))
    (batch,) = batches(rows, len(rows))
    for n, targets in enumerate(batch["targets"]):
        lines = [line.split(" | ") for line in rows.text(n).splitlines()]
        marked = [int(id) for mark, ids in lines if mark == "learnt" for id in ids.split()]
        counted = targets[batch["loss_mask"][n]] if "loss_mask" in batch else targets
        assert marked == counted.tolist()


def test_rows_that_have_no_text_say_so():
    with pytest.raises(IndexError, match="no row 2: there are 2"):
        st.windows(st.open_corpus(np.arange(9)), 4).text(2)
    with pytest.raises(TypeError, match="Records have no text"):
        st.records([1, 2]).text(0)
