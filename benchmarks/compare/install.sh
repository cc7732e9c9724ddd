#!/bin/sh
# Builds .venv-peers, as the other loaders' pins clash with each other and with s3fs.
set -eu
cd "$(dirname "$0")/../.."

"${PYTHON:-python3}" -m venv .venv-peers
install() { .venv-peers/bin/python -m pip install --quiet "$@"; }

# torch goes first, so that nothing chooses another. The benchmark needs no GPU: on Linux, set
# PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu to get the small build.
install torch==2.13.0
install torch==2.13.0 --requirement benchmarks/compare/dependencies.txt
# Without their own lists, which would bring torchvision, transformers and three clouds' SDKs.
# Megatron-core asks for Python 3.12, but its data sets build and run on 3.11 too.
install --no-deps --ignore-requires-python --requirement benchmarks/compare/peers.txt
