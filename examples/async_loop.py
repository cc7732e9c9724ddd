"""Train inside an event loop, where waiting for a batch holds up no other task.

python -m examples.async_loop
"""

import asyncio

import torch

import streamtok as st
from examples.tiny_gpt import TinyGPT, next_token_loss
from examples.toy_data import VOCAB_SIZE, walk


async def report(losses: asyncio.Queue[float]) -> None:
    while True:
        recent = [await losses.get() for _ in range(10)]
        print(f"mean loss {sum(recent) / len(recent):.2f}")


async def main() -> None:
    rows = st.windows(st.open_corpus(walk(22_000)), 32)
    model = TinyGPT(VOCAB_SIZE, 32, layers=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    losses: asyncio.Queue[float] = asyncio.Queue()
    reporter = asyncio.create_task(report(losses))
    async with st.Pipeline(rows, batch_size=16) as pipeline:
        async for batch in pipeline:
            loss = next_token_loss(model(batch["inputs"]), batch["targets"], batch.get("loss_mask"))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.put_nowait(loss.item())
    reporter.cancel()


if __name__ == "__main__":
    asyncio.run(main())
