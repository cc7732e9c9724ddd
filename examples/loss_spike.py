"""Find the document behind a loss spike, skip its steps, and resume from before them."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

import streamtok as st

VOCAB_SIZE, SEQ_LEN, STEPS, LEARNING_RATE = 64, 32, 100, 200
BAD_SHARD, BAD_TOKENS = "web/train_1.bin", range(4000, 4090)


def write_data(folder: Path) -> None:
    """Tokens that count upwards, which are easy to learn, and one document of noise."""
    for name in ("web/train_0.bin", BAD_SHARD, "code/train_0.bin"):
        tokens = (np.arange(9600) % VOCAB_SIZE).astype(np.uint16)
        if name == BAD_SHARD:
            tokens[BAD_TOKENS] = np.random.default_rng(0).integers(VOCAB_SIZE, size=len(BAD_TOKENS))
        (folder / name).parent.mkdir(exist_ok=True)
        tokens.tofile(folder / name)


def train(model: torch.nn.Module, pipeline: st.Pipeline, stop: int) -> dict[int, torch.Tensor]:
    """Train up to a step, and return the loss of each row in each step."""
    losses = {}
    for batch in pipeline:
        logits = model(batch["inputs"]).transpose(1, 2)
        token_losses = F.cross_entropy(logits, batch["targets"], reduction="none")
        row_losses = (token_losses * batch.get("loss_mask", 1)).mean(dim=1)
        model.zero_grad()
        row_losses.mean().backward()
        model.weight.data -= LEARNING_RATE * model.weight.grad
        losses[pipeline.step - 1] = row_losses.detach()
        if pipeline.step >= stop:
            break
    return losses


def main(folder: Path) -> None:
    write_data(folder)
    corpora = {name: st.open_corpus(folder / name, dtype="uint16") for name in ("web", "code")}
    rows = st.mix({name: st.windows(corpus, SEQ_LEN) for name, corpus in corpora.items()})
    pipeline = st.Pipeline(rows, batch_size=8)
    torch.manual_seed(0)
    model = torch.nn.Embedding(VOCAB_SIZE, VOCAB_SIZE)  # A bigram model.
    train(model, pipeline, stop=10)
    checkpoint = copy.deepcopy(model), pipeline.state_dict()

    losses = train(model, pipeline, STEPS)
    spike = max(losses, key=lambda step: losses[step].max())
    print(f"The loss spikes to {losses[spike].mean():.3f} at step {spike}.")
    origin = pipeline.locate(spike)[losses[spike].argmax()]
    print(f"Its worst row is from {origin.source}: token {origin.token_offset} of {origin.shard}.")

    # The document is longer than a row. Read around that place to see how far it goes.
    tokens = st.open_corpus(origin.shard, dtype="uint16")
    start = origin.token_offset - 4 * SEQ_LEN
    nearby = tokens.read(start, start + 9 * SEQ_LEN).astype(int)
    noise = start + np.flatnonzero(np.diff(nearby) % VOCAB_SIZE != 1)
    print(f"The noise runs from token {noise[0] + 1} to token {noise[-1]}.")
    found = [pipeline.find(token, shard=origin.shard, epoch=origin.epoch) for token in noise]
    steps = sorted({sighting.step for sightings in found for sighting in sightings})

    model, state = checkpoint
    pipeline.load_state_dict(state)
    pipeline.skip(steps)
    highest = max(loss.mean() for loss in train(model, pipeline, STEPS).values())
    print(f"Resumed without steps {steps}, the loss stays under {highest:.3f}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
