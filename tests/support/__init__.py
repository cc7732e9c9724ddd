"""Servers on loopback for the tests, the benchmarks and the demo. Nothing here imports pytest."""
