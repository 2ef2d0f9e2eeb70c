PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
TORCH ?= 2.14.1
# Some families' processors need torchvision, whose release must match torch's. Without it, their tests skip.
TORCHVISION ?= $(if $(filter 2.14.1,$(TORCH)),0.29.1)
KERNELS := .venv-kernels-$(TORCH)
# Pytest's logging would turn on the compiler's tracing, which is slow.
TEST_KERNELS := $(KERNELS)/bin/pytest -q -p no:logging -p no:cacheprovider --timeout 900
# The tests of pictures run there too, for its torchvision. It has no TRL, whose templates some of them need.
SEEING := not real_templates and not numbers_pictures and (not test_recipes or images)

.PHONY: demo setup test test-slow test-kernels test-kernels-sweep lint docs docs-serve bench bench-gpu

demo: .venv/.core
	$(BIN)/lit-rl fit -c configs/grpo.yaml $(ARGS)

setup: .venv/.dev

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-slow: .venv/.slow
	$(BIN)/pytest -m slow $(ARGS)

# Triton either interprets kernels or compiles them, for a whole process. So the two kinds of test run side by side.
test-kernels: $(KERNELS)/.installed
	TRITON_INTERPRET=1 $(TEST_KERNELS) tests/kernels/test_steps.py $(ARGS) & steps=$$!; \
	$(TEST_KERNELS) -n 2 tests/kernels/test_recipes.py tests/kernels/test_sweep.py $(ARGS); recipes=$$?; \
	wait $$steps && exit $$recipes
	$(TEST_KERNELS) -n 2 -m 'slow or not slow' tests/models/test_seeing.py tests/test_vision.py \
		tests/chat/test_pictures.py tests/modules/test_processor.py tests/test_recipes.py -k '$(SEEING)' $(ARGS)

test-kernels-sweep: $(KERNELS)/.installed
	$(TEST_KERNELS) -n 2 -m 'slow or not slow' tests/kernels/test_recipes.py tests/kernels/test_sweep.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.docs
	$(BIN)/zensical build --strict --clean

docs-serve: .venv/.docs
	$(BIN)/zensical serve $(ARGS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: .venv/.core
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# An empty file in .venv records each set of extras, so a target installs only when the requirements have changed.
.venv/.dev: EXTRAS := [dev]
.venv/.slow: EXTRAS := [slow]
.venv/.docs: EXTRAS := [docs]
.venv/.bench: EXTRAS := [trl,data,plot]

.venv/.core .venv/.dev .venv/.slow .venv/.docs .venv/.bench: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes"
	$(INSTALL) --editable ".$(EXTRAS)"
	@touch $@

# The kernels need a CUDA build of torch, which brings Triton. They need no driver.
$(KERNELS)/.installed: pyproject.toml constraints.txt
	@echo "Installing into $(KERNELS); the first time takes a few minutes and 6 GB"
	$(PYTHON) -m venv $(KERNELS)
	grep -v '^torch==' constraints.txt > $(KERNELS)/constraints.txt
	$(KERNELS)/bin/python -m pip install --quiet --disable-pip-version-check --constraint $(KERNELS)/constraints.txt \
		torch==$(TORCH) $(if $(TORCHVISION),torchvision==$(TORCHVISION) num2words) --editable ".[kernels]"
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
