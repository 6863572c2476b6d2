PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export DVC_NO_ANALYTICS := 1

.PHONY: demo test lint install constraints

demo: install
	$(BIN)/daer run
	@echo "Open reports/index.html"

# One thread each, or the processes would fight over the cores. Without cached bytecode, each
# command that a test starts would compile daer again.
test: install
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest \
		--numprocesses logical --maxprocesses 4 --dist worksteal

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,cluster,label-studio,segmentation]'
	touch $@

# Pins what is installed. PyTorch picks its own GPU libraries, which differ between platforms.
constraints:
	$(BIN)/pip list --format freeze --exclude-editable \
		| grep -viE '^(nvidia|cuda|triton|pip=|setuptools=)' > constraints.txt
