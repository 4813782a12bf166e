# Each target sets up what it needs in .venv, with the versions in constraints.txt.
PYTHON ?= python$(shell cat .python-version)
INSTALL = .venv/bin/python -m pip install --quiet --constraint constraints.txt

.PHONY: run test lint docs bench

run: .venv/installed
	.venv/bin/rltrain $(ARGS)

# Tests start many processes, each of which would otherwise compile the source again.
test: .venv/installed-dev
	env -u PYTHONDONTWRITEBYTECODE .venv/bin/pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: .venv/installed-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

docs: .venv/installed-dev
	.venv/bin/python docs/reference.py build/api

bench: .venv/installed-dev
	.venv/bin/python benchmarks/run.py $(ARGS)

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | .venv/bin/python
	$(INSTALL) --editable .
	touch $@

# pip takes minutes over so many packages.
.venv/installed-dev: pyproject.toml constraints.txt plugins/rltrain-td3/pyproject.toml | .venv/bin/python
	$(INSTALL) uv
	.venv/bin/uv pip install --quiet --python .venv --constraint constraints.txt --editable ".[dev]" --editable plugins/rltrain-td3
	touch $@ .venv/installed
