# Each target first installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
PACKAGES ?= -e ".[tensorflow,test,bench]"
INSTALL ?= $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test smoke bench bench-gpu lint

demo: $(VENV)/installed
	$(VENV)/bin/safesummary demo

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest --quiet -n auto --maxprocesses 4 -m 'not gpu' $(ARGS)
	$(VENV)/bin/python -m pytest --quiet -rs -m gpu --stand-in-gpu

smoke: $(VENV)/installed
	$(VENV)/bin/python -m pytest --quiet -n auto --maxprocesses 4 \
	  tests/test_traced.py tests/test_dead_runs.py tests/test_xla.py tests/test_keras_board.py

bench: $(VENV)/installed
	$(VENV)/bin/python -m benchmarks $(ARGS)

bench-gpu: $(VENV)/installed
	$(VENV)/bin/python -m benchmarks.gpu $(ARGS)

lint: $(VENV)/installed
	$(INSTALL) ruff mypy
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(PACKAGES)
	touch $@
