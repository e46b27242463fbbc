PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
VENV ?= .venv
BIN := $(VENV)/bin
# mypy follows the mapping of builder/ to pose_shards_builder only in a strict editable install.
EDITABLE := install --quiet --no-compile --disable-pip-version-check --config-settings editable_mode=strict --editable
INSTALL := $(BIN)/pip $(EDITABLE)
# A strict install links file by file, so a new file in one of these folders needs a new install.
INPUTS := setup.cfg pyproject.toml $(shell find builder -type d -not -name __pycache__)

# Python compiles only the modules that are used, and must be able to keep the result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint api test-hub-1 test-floors bench

demo: $(VENV)/installed
	$(BIN)/pose-shards demo
	$(BIN)/python examples/quickstart.py

quick: $(VENV)/installed-test
	$(BIN)/pytest -n auto --maxprocesses 4 -m "not slow" --ignore tests/system

test: $(VENV)/installed-test
	$(BIN)/pytest -n auto --maxprocesses 4

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

api: $(VENV)/installed-test
	$(BIN)/python scripts/make_api_page.py

# Real environments with the older releases in .ci/*.txt. They run the tests that depend on those releases.
# The releases between the oldest and the latest get the tests that call them most.
test-hub-1: TESTS = tests/loading tests/storage/test_remote.py tests/write/test_publish.py
test-floors: TESTS = --ignore tests/write/test_destinations.py
test-hub-1 test-floors: test-%: $(VENV)-%/installed
	CORE_ONLY=1 $(VENV)-$*/bin/pytest -n auto --maxprocesses 4 -m builder $(TESTS)

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(INPUTS) | $(BIN)/pip
	$(INSTALL) ".[crop,view]"
	touch $@

$(VENV)/installed-test: $(INPUTS) | $(BIN)/pip
	$(INSTALL) ".[test]"
	touch $@

# litdata asks for torchvision, which it does not use here and which would replace the pinned torch.
$(VENV)/installed-bench: $(INPUTS) | $(BIN)/pip
	$(INSTALL) ".[bench]"
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps litdata
	touch $@

$(VENV)-%/installed: .ci/%.txt $(INPUTS)
	$(if $(filter floors,$*),$(OLDEST_PYTHON),$(PYTHON)) -m venv $(@D)
	$(@D)/bin/pip $(EDITABLE) ".[test-core]" --constraint $<
	touch $@
