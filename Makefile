export SCRATCH_DEV_CACHE ?= /var/cache/slurm-scratch-dev
BIN := $(SCRATCH_DEV_CACHE)/venv/bin
SHELL_SCRIPTS = $(shell grep -rIlE '^\#!/bin/(ba)?sh|^\# shellcheck shell=' --exclude='*.py' --exclude='*.md' \
	.ci etc tests benchmarks $(wildcard packaging))

.PHONY: demo test lint bench

demo:
	@tests/rigs/setup demo
	@$(BIN)/python -m tests.rigs.demo

test:
	@tests/rigs/setup test
	@$(MAKE) --no-print-directory lint
	$(BIN)/pytest

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	shellcheck $(SHELL_SCRIPTS)
	$(BIN)/mypy
	$(BIN)/lint-imports

bench:
	@tests/rigs/setup bench
	$(BIN)/python -m benchmarks $(ONLY)
