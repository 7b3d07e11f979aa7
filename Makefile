PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
TORCH ?= 2.6
TORCH_TESTS ?= $(patsubst %,tests/test_%.py,torch_private versions variants tape)
RANK_TESTS := $(patsubst %,tests/test_%.py,ranks rank_failures parallel model_parallel hosts)
PADDLE_TESTS := $(wildcard tests/test_paddle*.py) tests/test_ports.py
DOCS_TESTS := $(patsubst %,tests/test_%.py,docs install page page_claims claims_of_equality)
NNABLA := .venv-nnabla
NNABLA_READY := $(NNABLA)/.ready

# NNabla has no build for a newer Python. A pyenv shim is on PATH even where it cannot run.
PYTHON310 ?= $(shell for python in python3.10 "$$(pyenv root 2>/dev/null)"/versions/3.10*/bin/python \
	.python310/bin/python; do "$$python" -c "" 2>/dev/null && echo "$$python" && break; done)

.PHONY: setup setup-nnabla setup-torch setup-engines test-engines demo test test-nnabla test-docs test-ranks test-paddle test-jax test-parity test-gpu test-torch gpu examples lint site corpus bench bench-engines

setup: $(READY)

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

setup-nnabla: $(NNABLA_READY)

$(NNABLA_READY): pyproject.toml requirements-nnabla.txt
	@python="$(PYTHON310)"; \
	if [ -z "$$python" ] && command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(CURDIR)/.python310" --channel conda-forge \
			python=3.10 && python=.python310/bin/python; \
	fi; \
	if [ -z "$$python" ] || ! "$$python" -c "import sys; sys.exit(sys.version_info[:2] != (3, 10))"; \
	then \
		echo "NNabla needs Python 3.10. Install it, or micromamba, or name it:" \
			"make PYTHON310=/path/to/python3.10" >&2; \
		exit 1; \
	fi; \
	"$$python" -m venv $(NNABLA)
	$(NNABLA)/bin/pip install --quiet -r requirements-nnabla.txt
	$(NNABLA)/bin/pip install --quiet --no-deps --editable .
	touch $@

demo: $(READY)
	$(BIN)/twinrun demo

test: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(addprefix --ignore=,$(RANK_TESTS) $(PADDLE_TESTS) $(DOCS_TESTS))
	$(MAKE) test-nnabla

test-nnabla: $(NNABLA_READY)
	$(NNABLA)/bin/pytest -n auto --maxprocesses 4 tests/nnabla

test-docs: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(DOCS_TESTS)

test-ranks: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(RANK_TESTS)

test-paddle: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(PADDLE_TESTS)

test-jax: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal tests/in_jax

test-parity: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal -m slow tests/test_parity.py

test-gpu: $(READY)
	tests/standin/run $(BIN)/python -m pytest -n auto --maxprocesses 2 tests/gpu

# On the torch that is installed, and with no download: .venv serves only if $(PYTHON) lacks twinrun.
gpu:
	@for python in $(PYTHON) $(BIN)/python; do \
		if "$$python" -c "import torch, twinrun" 2>/dev/null; then \
			exec tests/standin/run "$$python" benchmarks/gpu.py $(if $(PARTS),--only $(PARTS)); \
		fi; \
	done; \
	echo "Install twinrun beside your torch first: pip install '.[torch]' pytest hypothesis" >&2; \
	exit 2

# Another torch, from conda-forge. twinrun is installed within its own bounds, with no pins.
.torch-%/.ready: pyproject.toml
	micromamba create --quiet --yes --prefix "$(CURDIR)/.torch-$*" --channel conda-forge \
		pip "pytorch=$*=cpu_*"
	.torch-$*/bin/python -m pip install --quiet --editable ".[torch,onnx]" \
		hypothesis pytest pytest-timeout pytest-xdist
	touch $@

setup-torch: .torch-$(TORCH)/.ready

test-torch: setup-torch
	CONDA_PREFIX="$(CURDIR)/.torch-$(TORCH)" .torch-$(TORCH)/bin/python -m pytest \
		-n auto --maxprocesses 8 --dist worksteal $(TORCH_TESTS)

# They stay out of .venv, where transformers would import torchao in every test.
.engines/.ready: requirements-engines.txt $(READY)
	rm -rf .engines
	$(BIN)/pip install --quiet --no-deps --target .engines -r requirements-engines.txt
	micromamba create --quiet --yes --prefix "$(CURDIR)/.engines/conda" --channel conda-forge \
		python=3.11 llama-cpp-python=0.3.16 "llama.cpp=*=cpu*"
	cd .engines && ln -s conda/lib/python3.11/site-packages/llama_cpp conda/lib/python3.11/site-packages/diskcache .
	touch $@

setup-engines: .engines/.ready

ENGINES := PYTHONPATH="$(CURDIR)/.engines" LLAMA_CPP_LIB_PATH="$(CURDIR)/.engines/conda/lib"

test-engines: setup-engines
	$(ENGINES) $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal tests/engines

examples: $(READY) $(NNABLA_READY)
	$(BIN)/python examples/run.py --nnabla $(NNABLA)/bin/python

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

site: $(READY)
	rm -rf build/pages && mkdir -p build/pages
	tar -c *.md docs benchmarks/corpus/README.md tests/standin/README.md | tar -x -C build/pages
	$(BIN)/mkdocs build

.venv-bench/.ready: requirements-bench.txt $(READY)
	$(PYTHON) -m venv .venv-bench
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$(.venv-bench/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	OPGUARD_TRACING_BUILD=0 OPGUARD_CALLSITE_TRACER=0 .venv-bench/bin/pip install --quiet -r requirements-bench.txt
	touch $@

bench: .venv-bench/.ready
	.venv-bench/bin/python benchmarks/speed/run.py $(PARTS)

bench-engines: setup-engines
	$(ENGINES) $(BIN)/python benchmarks/other_engines.py $(PARTS)

corpus: $(READY)
	$(BIN)/python benchmarks/corpus/score.py --seeds 3
	$(BIN)/python benchmarks/corpus/score.py --seeds 3 --pairs hard_pairs
	$(BIN)/python benchmarks/ranks.py quiet
	$(BIN)/pytest -m slow tests examples tests/in_jax
