PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export DVC_NO_ANALYTICS := 1

.PHONY: repro test lint bench templates

repro: .venv/ready
	.venv/bin/dvc repro

test: .venv/ready
	OMP_NUM_THREADS=1 .venv/bin/pytest -n 2 --dist worksteal

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv/ready .venv-peers/ready
	.venv/bin/python -m benchmarks

# params.yaml, dvc.yaml and stages/, from the templates that `tokloom init` uses
templates: .venv/ready
	.venv/bin/python -m tokloom.cli.templates

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@# The tests need only its reader of .idx files, not the GPU stack that it asks for.
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --no-deps megatron-core
	touch $@

.venv-peers/ready: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	touch $@
