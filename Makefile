PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# No test, demo or benchmark may look for a cloud's metadata service.
export AWS_EC2_METADATA_DISABLED := true
# .ci/run puts these here. Without MinIO, moto's S3 server is used.
export PATH := $(CURDIR)/.tools/minio/bin:$(CURDIR)/.tools/nginx/bin:$(PATH)

# setuptools announces every editable install with a warning.
INSTALL_EDITABLE := PYTHONWARNINGS='ignore:Editable installation' $(BIN)/pip install --quiet --editable

C_SOURCES := $(wildcard streamtok/core/*.c)
C_FILES := $(C_SOURCES) $(wildcard streamtok/core/*.h)
STRICT_CC = $(CC) -shared -fPIC -Wall -Wextra -Werror -DPy_LIMITED_API=0x030B0000 $(C_SOURCES) \
	-I"$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')"

.PHONY: demo test test-sanitized test-slow test-lowest lint docs bench gpu

# An old pip finds no boto3 that suits both s3fs and moto.
# torch 2.13 has no wheel for Python 3.15, which gets the newest torch instead.
$(VENV)/installed: pyproject.toml setup.py $(C_FILES)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet 'torch==2.13.0; python_version < "3.15"'
	$(INSTALL_EDITABLE) . 'moto[server]'
	touch $@

# torchtitan's own pins would downgrade other packages, and bring CUDA with them.
$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL_EDITABLE) '.[dev]'
	$(BIN)/pip install --quiet --requirement tests/integrations/torchtitan-needs.txt
	$(BIN)/pip install --quiet --no-deps 'torchtitan==0.4.0; python_version < "3.14"'
	touch $@

demo: $(VENV)/installed
	$(BIN)/python -m examples.demo

test: $(VENV)/installed-dev
	$(BIN)/pytest -m 'not slow'

test-slow: $(VENV)/installed-dev
	$(BIN)/pytest -m slow

# The core's tests, on a copy of the package that is built with AddressSanitizer and UBSan.
test-sanitized: $(VENV)/installed-dev
	rm -rf build/sanitized && mkdir -p build/sanitized/tests
	cp -R streamtok build/sanitized && cp -R tests/core build/sanitized/tests
	$(STRICT_CC) -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all \
		-o build/sanitized/streamtok/core/_native.abi3.so
	cd build/sanitized && touch pytest.ini && PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so)" \
		$(CURDIR)/$(BIN)/python -m pytest --capture=sys tests/core/test_assemble.py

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
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(STRICT_CC) -O3 -o /dev/null
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/installed-dev
	bash benchmarks/compare/install.sh
	$(BIN)/python -m benchmarks.compare --chart docs/assets/throughput.svg $(ARGS)

# In $(PYTHON)'s own environment, which has the build of torch that suits the GPU. It downloads nothing.
gpu:
	$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no GPU.")'
	$(STRICT_CC) -O3 -fvisibility=hidden -o streamtok/core/_native.abi3.so
	status=0; \
	$(PYTHON) -m pytest tests/outputs/test_cuda*.py tests/integrations/test_attention_hardware.py || status=1; \
	$(PYTHON) -m benchmarks.gpu || status=1; \
	$(PYTHON) -m benchmarks.finetune || status=1; \
	exit $$status
