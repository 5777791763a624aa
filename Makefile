export SCRATCH_DEV_CACHE ?= /var/cache/slurm-scratch-dev
BIN := $(SCRATCH_DEV_CACHE)/venv/bin
# Most tests wait for daemons more than they compute. A file's tests share one cluster or guest.
PARALLEL ?= --numprocesses=3 --dist=loadfile --no-loadscope-reorder
PYTHONS ?= 3.10 3.15
SHELL_SCRIPTS = $(shell grep -rIlE '^\#!/bin/(ba)?sh|^\# shellcheck shell=' --exclude='*.py' --exclude='*.md' \
	.ci etc tests benchmarks $(wildcard packaging))

.PHONY: demo test test-crashes test-environments test-in-place test-programs lint bench package soak test-pythons test-slurm-24.11

demo:
	@tests/rigs/setup demo
	@$(BIN)/python -m tests.rigs.demo

test:
	@tests/rigs/setup test
	@$(MAKE) --no-print-directory lint
	$(BIN)/pytest $(PARALLEL)

# pip, uv, conda and the recipes with their real programs, on two nodes. It downloads a model of 90 MB.
test-environments:
	@tests/rigs/setup test-environments
	$(BIN)/pytest tests/environments

# git, DuckDB, zarr, Parquet, HDF5, make and TensorBoard leave what they would have in place.
test-in-place:
	@tests/rigs/setup test-in-place
	$(BIN)/pytest tests/in_place

# torch.distributed.checkpoint and Snakemake, each killed 50 times.
test-programs:
	@tests/rigs/setup test-programs
	$(BIN)/pytest -s tests/programs

# The saves' crash tests at every step, where `make test` takes every fifth.
test-crashes:
	@tests/rigs/setup test-cluster
	STRIDE=1 $(BIN)/pytest --numprocesses=2 tests/unit/test_save_crashes.py

lint:
	@tests/rigs/setup lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	shellcheck $(SHELL_SCRIPTS)
	$(BIN)/mypy
	$(BIN)/lint-imports

bench:
	@tests/rigs/setup bench
	$(BIN)/python -m benchmarks $(ONLY)

package:
	@tests/rigs/setup package
	$(BIN)/python packaging/build.py --output dist --cache $(SCRATCH_DEV_CACHE)/wheels $(if $(MACHINE),--machine $(MACHINE))

soak:
	@tests/rigs/setup soak
	$(BIN)/python -m tests.soak $(SOAK)

test-pythons:
	@tests/rigs/setup test-pythons $(PYTHONS)
	status=0; for version in $(PYTHONS); do \
		$(SCRATCH_DEV_CACHE)/python$$version/venv/bin/pytest $(PARALLEL) tests/unit tests/package/test_environment.py \
			|| status=1; \
	done; exit $$status

# Debian 13 has this Slurm, and Python 3.13.
test-slurm-24.11:
	@tests/rigs/setup test-slurm-24.11
	SCRATCH_TEST_DEBIAN=trixie $(BIN)/pytest tests/package/test_deb.py
	tests/rigs/debian trixie tests/rigs/setup test-cluster
	tests/rigs/debian trixie /var/cache/slurm-scratch-dev/venv/bin/pytest $(PARALLEL) \
		tests/cluster tests/package/test_running_jobs.py
