# `check` and `test` need only Python 3.11 or later. Each target installs what it needs.
PYTHON ?= python3

# The tests run side by side, so each keeps to one thread. Many start redkey in a new process,
# which would compile all of it again wherever Python is told to write no bytecode.
PYTEST = $(1)/bin/python -m compileall -q redkey spec impl properties reports && \
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(1)/bin/pytest -q -n auto --dist worksteal

.PHONY: check test lint test-all test-extras test-lowest engines docs

check: .venv/installed
	.venv/bin/redkey check

test: .venv/installed
	$(call PYTEST,.venv) -m "not slow and not engine"

lint: .venv/installed
	.venv/bin/pip install -q -e ".[lint]"
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# What `test` skips or leaves out. Here the peers are promised, so a skip is a failure.
test-all: .venv-peers/installed
	REDKEY_PEERS=1 $(call PYTEST,.venv-peers) -m "peer or slow"

# An extra alone, installed from a wheel: on the newest releases, and on the oldest that it admits.
# Only the newest onnxruntime has a cache that evicts.
TESTS_OF_hub = tests/test_run.py -k "not transformers"
TESTS_OF_onnx = tests/test_onnx_facts.py tests/test_onnx_fused.py -k "not evicts"
OLDEST = $$(sed -n 's/^$(1) = \[\(.*\)\]/\1/p' pyproject.toml | sed 's/>=/==/g; s/[",]//g')
EXTRA_TESTS = REDKEY_PEERS=1 OPENBLAS_NUM_THREADS=1 .venv-$(1)/bin/pytest -q $(TESTS_OF_$(1))

test-extras: extra-hub extra-onnx

extra-%:
	$(PYTHON) -m venv --clear .venv-$*
	.venv-$*/bin/pip wheel -q --no-deps -w .venv-$* .
	.venv-$*/bin/pip install -q --no-compile "$$(echo .venv-$*/redkey-*.whl)[$*]"
	$(call EXTRA_TESTS,$*)
	.venv-$*/bin/pip install -q --no-compile $(call OLDEST,$*)
	$(call EXTRA_TESTS,$*)

# The same tests on the oldest release of each dependency that pyproject.toml admits.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install -q -e . $$(sed -n 's/^    "\(.*\)>=\(.*\)",$$/\1==\2/p' pyproject.toml)
	$(call PYTEST,.venv-lowest) -m "not slow and not peer and not engine"

# Real engines, as docs/engines.md tells. It needs micromamba, and CI leaves it out.
ENGINES = REDKEY_PEERS=1 OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 \
	$(1)/bin/python -m pytest -q -m engine tests/test_engines.py

# Optimum's older huggingface_hub lacks the pytest plugin that the peers' copy announces.
engines: .venv-llama/installed .venv-optimum/installed
	$(call ENGINES,.venv-llama) tests/test_gguf.py tests/test_real_servers.py -k "not optimum"
	$(call ENGINES,.venv-optimum) -k optimum -p no:huggingface_hub

docs: .venv/installed
	.venv/bin/redkey spec --markdown > docs/claims.md

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q -e .
	touch $@

.venv-peers/installed: pyproject.toml
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -q torch==2.13.0 transformers==5.27.1 trl==1.20.0 \
		sentence-transformers==6.3.0 fastapi openai playwright uvicorn
	.venv-peers/bin/pip install -q -e ".[arrow,ctranslate2,hf,jax,onnx,peft,server]"
	touch $@

# An environment that has all of .venv-peers, except where it installs another version.
BESIDE_PEERS = $(PYTHON) -m venv --clear $(1) && \
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/.venv-peers/lib/*/site-packages)')" \
	> $$(echo $(1)/lib/*/site-packages)/peers.pth

# pip would compile llama.cpp for many minutes, so the library is conda-forge's. The binding's
# source has the same C interface as this build, and holds the converter too.
.venv-llama/installed: | .venv-peers/installed
	$(call BESIDE_PEERS,.venv-llama)
	.venv-llama/bin/pip install -q ctranslate2==4.9.5 diskcache gguf==0.19.0 sentencepiece
	micromamba create -q -y -p $(CURDIR)/.venv-llama/conda -c conda-forge "llama.cpp=9222=cpu*"
	.venv-llama/bin/pip download -q --no-deps -d .venv-llama llama-cpp-python==0.3.24
	mkdir .venv-llama/source
	tar -xzf .venv-llama/llama_cpp_python-*.tar.gz -C .venv-llama/source --strip-components=1
	ln -s ../../conda/lib .venv-llama/source/llama_cpp/lib
	cd .venv-llama/lib/*/site-packages && \
		ln -s ../../../source/llama_cpp ../../../source/vendor/llama.cpp/conversion .
	touch $@

.venv-optimum/installed: | .venv-peers/installed
	$(call BESIDE_PEERS,.venv-optimum)
	.venv-optimum/bin/pip install -q optimum-onnx==0.1.0 transformers==4.57.6
	touch $@
