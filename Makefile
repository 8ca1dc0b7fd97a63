PYTHON ?= python3
VENV ?= .venv
MODEL ?= google/vit-base-patch16-224
# The data sets of docs/data.md. With no IMAGES there, the demo runs on sample photos.
DATA ?= ../shared/data
IMAGES ?= $(wildcard $(DATA)/photos)
OUT ?= fast-vit

BIN := $(VENV)/bin

# Few of torch's thousands of modules are ever imported, so they are compiled on first use, not by pip.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest lint benchmark

demo: $(VENV)/.installed
	$(BIN)/tersa speedup "$(MODEL)" $(if $(IMAGES),"$(IMAGES)") -o "$(OUT)" $(ARGS)

test: $(VENV)/.installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder

# The same tests, with every dependency at its lower bound in pyproject.toml.
test-oldest: .venv-oldest/.installed
	$(MAKE) test VENV=.venv-oldest

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: $(VENV)/.installed
	$(BIN)/pip install --quiet openvino nncf  # peers only; no dependency of Tersa, as they report usage unless stopped
	test -d "$(OUT)" || $(MAKE) demo
	$(BIN)/python benchmarks/speedup.py "$(MODEL)" "$(OUT)" "$(IMAGES)"
	$(BIN)/python benchmarks/operators.py "$(OUT)"

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@

.venv-oldest/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet uv
	.venv-oldest/bin/uv pip install --python .venv-oldest --resolution lowest-direct --editable ".[dev]"
	touch $@
