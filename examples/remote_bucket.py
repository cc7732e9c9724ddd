"""Write shards to a bucket, and train straight from it with nothing on the local disk.

    python -m examples.remote_bucket                      # an object store in memory
    python -m examples.remote_bucket s3://bucket/folder   # yours, with your usual credentials

The folder must hold no shards yet, and those written are left there.
"""

import sys

import torch

import streamtok as st
from examples.tiny_gpt import TinyGPT, next_token_loss
from examples.toy_data import VOCAB_SIZE, walk


def main(url: str = "memory://bucket/folder") -> None:
    st.write(url, walk(22_000), dtype="uint16", shard_tokens=5_000)
    corpus = st.open_corpus(url)
    print(f"{corpus.num_tokens:,} tokens in {len(corpus.shards)} shards at {url}")

    model = TinyGPT(VOCAB_SIZE, 32, layers=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with st.Pipeline(st.windows(corpus, 32), batch_size=16) as pipeline:
        for step, batch in enumerate(pipeline):
            loss = next_token_loss(model(batch["inputs"]), batch["targets"], batch.get("loss_mask"))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 10 == 0:
                print(f"step {step:2}  loss {loss.item():.2f}")
        print(pipeline.stats())


if __name__ == "__main__":
    main(*sys.argv[1:])
