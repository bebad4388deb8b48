PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PACKAGES := engine cli flows tasks storage
CONSUMERS := $(basename $(notdir $(wildcard tests/consumers/environments/*.txt)))

.PHONY: demo serve test test-consumers lint bench bench-local bench-s3 bench-dcp bench-service install

demo: install
	$(BIN)/shardflow convert hf://HuggingFaceTB/SmolLM2-135M-Instruct out/smollm2-tp3 --tp 3 --prefect

serve: install
	$(BIN)/shardflow serve $(ARGS)

test: lint
	$(BIN)/pytest -n 2 --dist loadgroup

test-consumers: install $(CONSUMERS:%=.consumers/%/.installed)
	$(BIN)/pytest tests/consumers $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p shardflow -p benchmarks

bench: bench-local bench-s3 bench-dcp bench-service

bench-local bench-s3 bench-dcp bench-service: bench-%: install
	$(BIN)/python -m benchmarks.$* $(ARGS)

install: $(VENV)/.linked

$(VENV)/.dependencies: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]' --config-settings editable_mode=strict
	touch $@

# The editable install is a tree of links to single files, so it is made again when a folder's files change.
$(VENV)/.linked: $(VENV)/.dependencies $(shell find $(PACKAGES) -type d -not -name __pycache__)
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable . --config-settings editable_mode=strict
	touch $@

.consumers/%/.installed: tests/consumers/environments/%.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-deps --requirement $<
	touch $@
