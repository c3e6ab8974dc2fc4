PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses $(JOBS) --dist worksteal --quiet --instafail --durations 15

# Tests start many processes, each of which would compile our source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-full test-gpu test-newest lint

demo: .venv/.base
	$(BIN)/shardwise demo

test: .venv/.dev
	$(PYTEST) --junitxml .reports/quick.xml -m "not slow and not full"

test-all: test
	$(PYTEST) --junitxml .reports/slow.xml -m "slow and not full"

test-full: .venv/.dev
	$(PYTEST) --junitxml .reports/full.xml

# It installs nothing, since a GPU's machine has its own build of torch, and may have no network.
test-gpu:
	PYTHONPATH=$(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH)) HF_HUB_OFFLINE=1 $(or $(wildcard $(BIN)/python),$(PYTHON)) \
		-m pytest tests/gpu --quiet --durations 5 --maxfail 5 --junitxml .reports/gpu.xml -o junit_family=xunit1

# CI has the oldest torch that the project declares. This takes the newest.
test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --upgrade --editable '.[dev]' torch
	.venv-newest/bin/pytest --numprocesses $(JOBS) tests/training/test_parity.py tests/graph/execute/test_parity.py tests/cli/test_demo.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
