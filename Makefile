PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# No test, demo or benchmark may look for a cloud's metadata service.
export AWS_EC2_METADATA_DISABLED := true
# .ci/run puts MinIO here. Without it, moto's S3 server is used.
export PATH := $(CURDIR)/.tools/minio/bin:$(PATH)

.PHONY: demo test test-slow test-lowest lint docs bench

# An old pip finds no boto3 that suits both s3fs and moto.
# torch 2.13 has no wheel for Python 3.15, which gets the newest torch instead.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet 'torch==2.13.0; python_version < "3.15"'
	$(BIN)/pip install --quiet --editable . 'moto[server]'
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: $(VENV)/installed
	$(BIN)/python -m examples.demo

test: $(VENV)/installed-dev
	$(BIN)/pytest -m 'not slow'

test-slow: $(VENV)/installed-dev
	$(BIN)/pytest -m slow

# Our own dependencies at their lower bounds; the tools that test them at their newest.
test-lowest: $(VENV)/installed-dev
	$(BIN)/uv pip compile --quiet --no-deps --resolution lowest-direct --extra all pyproject.toml \
		--output-file .venv/lowest.txt --upgrade
	$(BIN)/uv venv --clear --python $(PYTHON) .venv-lowest
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv-lowest \
		--constraint .venv/lowest.txt --editable '.[dev]'
	.venv-lowest/bin/pytest -m 'not slow' $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/installed-dev
	bash benchmarks/compare/install.sh
	$(BIN)/python -m benchmarks.compare --chart docs/assets/throughput.svg $(ARGS)
