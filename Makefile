PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export DVC_NO_ANALYTICS := 1

.PHONY: repro test test-all test-oldest lint bench templates

repro: .venv/pipeline
	.venv/bin/dvc repro

test: .venv/ready
	OMP_NUM_THREADS=1 .venv/bin/pytest -n 2 --dist worksteal -m "not slow"

test-all: test
	OMP_NUM_THREADS=1 .venv/bin/pytest -n 2 --dist worksteal -m slow

# The tests again, on the lowest version of each dependency that pyproject.toml allows.
# torchcodec needs a newer torch, and the table of model types lists those of the newest transformers.
test-oldest: .venv-oldest/ready
	TOKLOOM_TEST_FFMPEG= OMP_NUM_THREADS=1 .venv-oldest/bin/pytest -n 2 --dist worksteal -k "not names_every_class"

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv/ready .venv-peers/ready
	.venv/bin/python -m benchmarks

# params.yaml, dvc.yaml and stages/, from the templates that `tokloom init` uses
templates: .venv/ready
	.venv/bin/python -m tokloom.project.templates

.venv/pipeline: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[demo,vbpe]"
	touch $@

.venv/ready: .venv/pipeline
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@# The tests need only its reader of .idx files, not the GPU stack that it asks for.
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --no-deps megatron-core
	touch $@

# pip takes too long to find test tools that go with old versions.
.venv-oldest/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet uv
	sed -n '/^dependencies/,/^all =/p' $< | grep -oE '"[^"]+>=[0-9.]+' | sed -E 's/"|\[.*\]//g; s/>=/==/' > $(@D)/bounds.txt
	.venv-oldest/bin/uv pip install --quiet --system-certs --python $(@D) --constraint $(@D)/bounds.txt --editable ".[dev]"
	.venv-oldest/bin/uv pip install --quiet --system-certs --python $(@D) --constraint constraints.txt --no-deps megatron-core
	touch $@

.venv-peers/ready: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	touch $@
