PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# mypy follows the mapping of builder/ to pose_shards_builder only in a strict editable install.
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --config-settings editable_mode=strict --editable
# A strict install links file by file, so a new file in one of these folders needs a new install.
INPUTS := setup.cfg $(shell find builder -type d -not -name __pycache__)

.PHONY: demo test lint test-datasets-3 bench

demo: $(VENV)/installed
	$(BIN)/pose-shards demo
	$(BIN)/python examples/quickstart.py

test: $(VENV)/installed-test
	$(BIN)/pytest -n auto --maxprocesses 4

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The builder's tests, with datasets 3.6.0 and its pins laid over the newer ones.
test-datasets-3: $(VENV)/installed-test $(VENV)/datasets-3
	PYTHONPATH=$(abspath $(VENV)/datasets-3) EXPECTED_DATASETS=3.6.0 $(BIN)/pytest -n auto --maxprocesses 4 -m builder

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(INPUTS) | $(BIN)/pip
	$(INSTALL) .
	touch $@

$(VENV)/installed-test: $(INPUTS) | $(BIN)/pip
	$(INSTALL) ".[test]"
	touch $@

# litdata asks for torchvision, which it does not use here and which would replace the pinned torch.
$(VENV)/installed-bench: $(INPUTS) | $(BIN)/pip
	$(INSTALL) ".[bench]"
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps litdata
	touch $@

$(VENV)/datasets-3: | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --target $@ --no-deps \
		datasets==3.6.0 fsspec==2025.3.0 dill==0.3.8 multiprocess==0.70.16
