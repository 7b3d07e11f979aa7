PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo test lint corpus

setup: $(READY)

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: $(READY)
	$(BIN)/twinrun demo

test: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 8

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

corpus: $(READY)
	$(BIN)/python benchmarks/corpus/score.py --seeds 3
	$(BIN)/python benchmarks/corpus/score.py --seeds 3 --pairs hard_pairs
	$(BIN)/python benchmarks/ranks.py quiet
	$(BIN)/pytest -m slow
