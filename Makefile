PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
CONSUMERS := $(basename $(notdir $(wildcard tests/consumers/environments/*.txt)))

BENCHMARKS := $(addprefix bench-,local large scaling layouts plans keys s3 hub load dcp cluster service sweep formulas perplexity zero)
GPU_VENV ?= .venv-gpu

.PHONY: demo serve test test-consumers test-crashes test-types test-families test-gpu lint options-page bench $(BENCHMARKS) bench-gpu install

demo: install
	$(BIN)/shardflow convert hf://HuggingFaceTB/SmolLM2-135M-Instruct out/smollm2-vllm-tp3 --layout vllm --tp 3 --prefect

serve: install
	$(BIN)/shardflow serve $(ARGS)

test: lint
	$(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder

test-consumers: install $(CONSUMERS:%=.consumers/%/.installed)
	$(BIN)/pytest tests/consumers $(ARGS)

test-crashes: install
	EVERY_KILL=1 $(BIN)/pytest -n 2 tests/storage/test_crashes.py $(ARGS)

test-types: install
	HF_HUB_OFFLINE=1 $(BIN)/pytest tests/types -rf $(ARGS)

test-families: install
	HF_HUB_OFFLINE=1 $(BIN)/python -m tests.families.survey $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p shardflow -p benchmarks

options-page: install
	$(BIN)/python -m tests.schema.options_page

bench: $(BENCHMARKS)

$(BENCHMARKS): bench-%: install
	$(BIN)/python -m benchmarks.$* $(ARGS)

bench-s3 bench-load: $(VENV)/.rivals
bench-formulas: .rivals/llmcompressor/.installed .rivals/mergekit/.installed
bench-zero: .consumers/deepspeed/.installed

test-gpu: $(GPU_VENV)/.installed
	TEST_DEVICE=$(or $(DEVICE),cuda) $(GPU_VENV)/bin/python -m pytest --noconftest tests/gpu $(ARGS)

bench-gpu: $(GPU_VENV)/.installed
	$(GPU_VENV)/bin/python -m benchmarks.gpu $(ARGS)

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@

# What shardflow is measured against.
$(VENV)/.rivals: $(VENV)/.installed
	$(BIN)/pip install --quiet obstore runai-model-streamer runai-model-streamer-s3
	touch $@

# These two need other versions of transformers.
.rivals/%/.installed:
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet '$(TORCH)' $*
	touch $@

# The engine alone, with no Prefect or s3fs. It borrows what $(PYTHON) has, so that the machine's own torch is used.
$(GPU_VENV)/.installed:
	$(PYTHON) -m venv $(GPU_VENV)
	$(PYTHON) -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")' > "$$(echo $(GPU_VENV)/lib/*/site-packages)/borrowed.pth"
	$(GPU_VENV)/bin/pip install --quiet 'torch>=2.8' einops numpy pydantic pyyaml rich simpleeval typer zlib-ng pytest safetensors 'setuptools>=77'
	$(GPU_VENV)/bin/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

.consumers/%/.installed: tests/consumers/environments/%.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-deps --requirement $<
	touch $@
