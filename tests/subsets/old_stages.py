"""Two-stage runs that today's `unseen` would stop. Run under 0.2.0, this prints their states."""

import itertools
import json

import numpy as np

import streamtok as st


def windows(first, num_rows, seq_len=4, stride=4):
    tokens = np.arange(first, first + num_rows * stride + seq_len, dtype=np.uint32)
    return st.windows(st.open_corpus(tokens), seq_len, stride=stride)


def cooling():
    sources = {"a": windows(0, 1000), "b": windows(10**4, 400), "c": windows(10**5, 500)}
    return st.mix(sources, {0: {"a": 1, "b": 1}, 5000: {"a": 1, "c": 1}})


FIRST_STAGES = {
    "nearly through, with a cool-down to come": (cooling, 196),
    "plain": (lambda: windows(0, 1000), 97),
    "a short stride": (lambda: windows(0, 1_200_000, 8, 5), 3),
}


def second_stage(name, saved):
    left = st.unseen(FIRST_STAGES[name][0](), saved).corpora
    rows = st.mix({source: st.windows(corpus, 8) for source, corpus in left.items()})
    return st.Pipeline(rows, 4, output="numpy", shuffle="exact", prefetch=1)


def next_inputs(loader):
    return [batch["inputs"].sum(axis=1).tolist() for batch in itertools.islice(loader, 3)]


if __name__ == "__main__":
    for name, (rows, step) in FIRST_STAGES.items():
        one = st.Pipeline(rows(), 10, output="numpy", shuffle="exact")
        one.seek(step)
        two = second_stage(name, one.state_dict())
        two.seek(10**6)
        print(json.dumps([name, one.state_dict(), two.state_dict(), next_inputs(two)]))
