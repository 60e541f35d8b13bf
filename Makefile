# Each target makes the virtual environment that it needs. Only Python 3.11+ and make are assumed.
PYTHON ?= python3
BIN := .venv/bin
# Modules are compiled when they are first imported, and most never are.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --only-binary :all: --constraint constraints.txt

.PHONY: demo unit test lint wheel installs study bench clean

demo: .venv/.core
	$(BIN)/retrodict demo combustor-2d --out out

unit: .venv/.dev
	$(BIN)/pytest tests/unit -m "not (slow or study)"

test: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m "not (slow or study)"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: | $(BIN)/python
	rm -rf build
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir build .
	PYTHON=$(PYTHON) .ci/install --constraint "$(CURDIR)/constraints.txt" "$(CURDIR)"/build/*.whl

# The committed tree from its git URL, with the lowest versions that it declares; and the wheel with
# the newest, beside ArviZ. NEWEST is the latest Python for which every dependency has a wheel.
NEWEST ?= python3.14
installs: wheel
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml > build/lowest.txt
	PYTHON=$(PYTHON) .ci/install --constraint "$(CURDIR)/build/lowest.txt" "git+file://$(CURDIR)"
	PYTHON=$(NEWEST) .ci/install arviz "$(CURDIR)"/build/*.whl

study: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m "slow or study"

bench: study .venv/.bench
	$(BIN)/python benchmarks/records.py run

clean:
	rm -rf .venv

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "retrodict needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	@touch $@ .venv/.core
