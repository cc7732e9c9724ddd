"""Decide what to train on, stage by stage, without writing any token twice.

    python -m examples.choosing_data

The run leaves out web pages with a low score, makes two passes over code, gains a source at a
checkpoint, and ends with longer rows on what it has not seen.
"""

import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

import streamtok as st
from examples.toy_data import EOS_ID, VOCAB_SIZE

ALPHABETS = {"web": range(2, 22), "code": range(22, 42), "math": range(42, 62)}


def write_source(folder: Path, alphabet: range, count: int) -> st.Corpus:
    """Documents that count through an alphabet. Those with a low score are noise."""
    random = np.random.default_rng(alphabet.start)
    records = []
    for score in random.uniform(0.3 if folder.name == "web" else 0.5, 1, count):
        steps = random.integers(1, 2 if score >= 0.5 else 20, 40)
        records.append({"tokens": alphabet.start + steps.cumsum() % 20, "score": score})
    st.write(folder, records, dtype="uint16", eos_id=EOS_ID, keep=["score"])
    return st.open_corpus(folder, cache_dir=folder.parent / "cache")


def losses_of(model: torch.nn.Module, batch: dict) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row's summed loss, and how many targets it counts."""
    logits = model(batch["inputs"]).transpose(1, 2)
    losses = F.cross_entropy(logits, batch["targets"], reduction="none")
    return (losses * batch["loss_mask"]).sum(1), batch["loss_mask"].sum(1)


def train(model: torch.nn.Module, pipeline: st.Pipeline, steps: int) -> dict:
    for batch in islice(pipeline, steps):
        losses, counts = losses_of(model, batch)
        model.zero_grad()
        (losses.sum() / counts.sum()).backward()
        model.weight.data -= 50 * model.weight.grad
    return pipeline.state_dict()


@torch.no_grad()
def report(stage: str, model: torch.nn.Module, validation: st.Pipeline) -> None:
    totals, targets = torch.zeros(2, len(ALPHABETS))
    for batch in validation:
        losses, counts = losses_of(model, batch)
        totals.index_add_(0, batch["source"], losses)
        targets.index_add_(0, batch["source"], counts.float())
    each = zip(ALPHABETS, totals / targets, strict=True)
    print(f"{stage:12}", *(f"{name} loss {loss:.2f}" for name, loss in each), sep="  ")


def windows_of(corpora: dict[str, st.Corpus], seq_len: int) -> dict[str, st.Rows]:
    return {
        name: st.windows(corpus, seq_len, document_masks=True) for name, corpus in corpora.items()
    }


def main(folder: Path) -> None:
    corpora = {
        name: write_source(folder / name, letters, 600) for name, letters in ALPHABETS.items()
    }
    corpora["web"] = corpora["web"].select(lambda columns: columns["score"] >= 0.5)
    print(f"{corpora['web'].num_documents} of 600 web pages are kept.")
    held_out = windows_of({name: corpus[:1000] for name, corpus in corpora.items()}, 16)
    validation = st.Pipeline(st.mix(held_out), batch_size=32, evaluation=True)
    rows = windows_of({name: corpus[1000:] for name, corpus in corpora.items()}, 16)
    torch.manual_seed(0)
    model = torch.nn.Embedding(VOCAB_SIZE, VOCAB_SIZE)  # A bigram model.

    first = st.mix({"web": rows["web"], "code": rows["code"]}, passes={"web": 1, "code": 2})
    state = train(model, st.Pipeline(first, batch_size=16), steps=30)
    report("two sources", model, validation)

    second = st.mix(rows, passes={"web": 1, "code": 2, "math": 1})
    pipeline = st.Pipeline(second, batch_size=16)
    pipeline.load_state_dict(state)
    state = train(model, pipeline, steps=30)
    report("with math", model, validation)

    left = st.unseen(second, state, tokens=30 * 4 * 64)
    train(model, st.Pipeline(st.mix(windows_of(left.corpora, 64)), batch_size=4), steps=30)
    report("longer rows", model, validation)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
