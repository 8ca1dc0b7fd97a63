PYTHON ?= python3
VENV ?= .venv
MODEL ?= google/vit-base-patch16-224
# The data sets of docs/data.md. With no IMAGES there, the demo runs on sample photos.
DATA ?= ../shared/data
IMAGES ?= $(wildcard $(DATA)/photos)
OUT ?= fast-vit
# 500 photos can certify two points. Sample photos certify nothing, so with those the demo asks for a speed.
ARGS ?= $(if $(IMAGES),--max-drop 2,--min-speedup 2.5 --no-draft)

SUITE ?= suite

BIN := $(VENV)/bin

# Few of torch's thousands of modules are ever imported, so they are compiled on first use, not by pip.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test runtimes test-oldest lint suite gpu

demo: $(VENV)/.installed
	$(BIN)/tersa speedup "$(MODEL)" $(if $(IMAGES),"$(IMAGES)") -o "$(OUT)" $(ARGS)

test: $(VENV)/.installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder

# The same tests, with every dependency at its lower bound in pyproject.toml.
test-oldest: .venv-oldest/.installed
	$(MAKE) test VENV=.venv-oldest

# Other runtimes, for the tests of saved folders. Their versions conflict with ours, so each has a folder of its own.
runtimes: $(VENV)/.installed $(VENV)/runtimes/.installed

$(VENV)/runtimes/.installed: Makefile | $(BIN)/pip
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(@D)/old onnxruntime==1.17.3 numpy==1.26.4
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(@D)/optimum \
		optimum==2.1.0 optimum-onnx==0.1.0 transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.2
	npm install --silent --ignore-scripts --prefix $(@D)/web onnxruntime-web@1 @huggingface/transformers@4
	touch $@

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Takes about two hours. SUITE_ARGS may name some --rows, or the checkout of a --release to compare with.
suite: $(VENV)/.installed
	$(BIN)/pip install --quiet nncf  # a peer only; no dependency of Tersa, as it reports usage unless stopped
	$(BIN)/python benchmarks/suite.py "$(DATA)" "$(SUITE)" $(SUITE_ARGS)

# On an NVIDIA GPU: the tests for CUDA, and then the table of docs/gpus.md. GPU_ARGS may name some --rows.
gpu: $(VENV)/.installed
	$(BIN)/python -c "from tersa.targets.cuda.target import find_gpu; find_gpu(None)"
	$(BIN)/pytest -k "cuda or gpu"
	$(BIN)/python benchmarks/gpu.py "$(DATA)" "$(SUITE)" $(GPU_ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@

.venv-oldest/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet uv
	.venv-oldest/bin/uv pip install --python .venv-oldest --resolution lowest-direct --editable ".[dev]"
	touch $@
