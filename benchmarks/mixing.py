"""How well batches mix data that is sorted by topic. A perfect shuffle scores 1.0."""

import numpy as np

import streamtok as st
from streamtok.order import Order
from streamtok.order.orders import ShardOrder

NUM_ROWS, TOPICS = 4_000_000, 20
BATCH_ROWS = (64, 256, 512, 4096)


def topic_variance(order: Order, batch_rows: int) -> float:
    """Return the variance of each topic's count in a batch, over that of independent draws."""
    rows = order.rows_at(np.arange(NUM_ROWS // batch_rows * batch_rows))
    topics = (rows * TOPICS // NUM_ROWS).reshape(-1, batch_rows)
    variance = np.mean([(topics == topic).sum(axis=1).var() for topic in range(TOPICS)])
    return variance / (batch_rows / TOPICS * (1 - 1 / TOPICS))


def main() -> None:
    rows = st.windows(st.synthetic(NUM_ROWS * 2048 + 1, vocab_size=2), 2048)
    orders = {
        "True": rows.order(st.Lanes(), 0),
        "Lanes(3072, 32)": rows.order(st.Lanes(3072, 32), 0),
        '"exact"': rows.order("exact", 0),
        '"shards", of 100': ShardOrder(np.linspace(0, NUM_ROWS, 101).astype(int), 0),
    }
    print(f"{'shuffle':18}", *(f"{size:6} rows" for size in BATCH_ROWS))
    for name, order in orders.items():
        print(f"{name:18}", *(f"{topic_variance(order, size):11.2f}" for size in BATCH_ROWS))


if __name__ == "__main__":
    main()
