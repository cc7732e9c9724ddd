"""streamtok beside other token loaders. Run `python -m benchmarks.compare --help`. Linux only.

Every contender does one job: an epoch of the same uint16 tokens, shuffled in its own way, as pairs
of contiguous 32 x 2,048 int64 torch tensors. Each run has a fresh process. Imports are outside the
clock, and opening the data is inside. Converting data to a loader's format is never timed.

Where a choice could tilt the result, it goes to the other loader: streamtok runs at its defaults,
while the others get the best of several set-ups and the cheapest collation we know.
"""
