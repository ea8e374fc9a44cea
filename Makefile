# `check` and `test` need only Python 3.11 or later. Each target installs what it needs.
PYTHON ?= python3

# The tests run side by side, so each keeps to one thread. Many start redkey in a new process,
# which would compile all of it again wherever Python is told to write no bytecode.
PYTEST = $(1)/bin/python -m compileall -q redkey spec impl properties reports && \
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(1)/bin/pytest -q -n auto --dist worksteal

.PHONY: check test lint test-all test-lowest docs

check: .venv/installed
	.venv/bin/redkey check

test: .venv/installed
	$(call PYTEST,.venv) -m "not slow"

lint: .venv/installed
	.venv/bin/pip install -q -e ".[lint]"
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# What `test` skips or leaves out. Here the peers are promised, so a skip is a failure.
test-all: .venv-peers/installed
	REDKEY_PEERS=1 $(call PYTEST,.venv-peers) -m "peer or slow"

# The same tests on the oldest release of each dependency that pyproject.toml admits.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install -q -e . $$(sed -n 's/^    "\(.*\)>=\(.*\)",$$/\1==\2/p' pyproject.toml)
	$(call PYTEST,.venv-lowest) -m "not slow and not peer"

docs: .venv/installed
	.venv/bin/redkey spec --markdown > docs/claims.md

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q -e .
	touch $@

.venv-peers/installed: pyproject.toml
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -q torch==2.13.0 transformers==5.27.1
	.venv-peers/bin/pip install -q -e ".[hf,jax,onnx]"
	touch $@
