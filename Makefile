PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo setup test test-slow lint bench bench-gpu

demo: .venv/.core
	$(BIN)/lit-rl fit -c configs/grpo.yaml $(ARGS)

setup: .venv/.dev

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-slow: .venv/.slow
	$(BIN)/pytest -m slow $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: .venv/.core
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# An empty file in .venv records each set of extras, so a target installs only when the requirements have changed.
.venv/.dev: EXTRAS := [dev]
.venv/.slow: EXTRAS := [slow]
.venv/.bench: EXTRAS := [trl,data,plot]

.venv/.core .venv/.dev .venv/.slow .venv/.bench: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes"
	$(INSTALL) --editable ".$(EXTRAS)"
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
