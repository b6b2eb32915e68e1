PYTHON ?= python3
BIN := .venv/bin

# The installs compile nothing, so Python must be free to cache the modules that are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs gpu

demo: .venv/lab
	$(BIN)/wolfling demo

test: .venv/dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: .venv/docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

gpu: .venv/dev
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/pytest -q tests/engine/test_triton.py
	$(BIN)/wolfling bench --device cuda
	$(BIN)/wolfling bench --device cuda --suite rules --models resnet34,transformer

# Each of these files records that an extra is installed.
.venv/lab .venv/dev .venv/docs: .venv/%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile torch==2.13.0
	$(BIN)/pip install -q --no-compile -e ".[$*]"
	touch $@
