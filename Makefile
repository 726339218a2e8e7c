PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal

.PHONY: demo test test-ci test-all collect lint

demo: $(VENV)/requirements.txt
	$(BIN)/python generate.py --ckpt bundled --spec --prompt "Once upon a time"
	$(BIN)/python generate.py --ckpt bundled --spec --prompt "在深夜，"
	$(BIN)/python generate.py --ckpt bundled --compare --prompt "Once upon a time" --engine torch
	$(BIN)/python generate.py --ckpt bundled --compare --prompt "Once upon a time" --engine fused
	@echo
	@echo "In model.py, a pass over five tokens takes hardly longer than over one, so every accepted draft saves time."
	@echo "The fused engine has no such idle time left in so small a model. It is much faster, and drafts gain it nothing."

# The quick tests, then those and the slow ones, then every test. pyproject.toml says what each mark means.
test: $(VENV)/requirements-dev.txt
	$(PYTEST)

test-ci: $(VENV)/requirements-dev.txt
	$(PYTEST) -m "not slowest"

test-all: $(VENV)/requirements-dev.txt
	$(PYTEST) -m ""

# In a new environment, this shows that the README's `python -m pytest` starts with requirements.txt alone.
collect: $(VENV)/requirements.txt
	$(BIN)/python -m pytest -qq --collect-only -m ""

lint: $(VENV)/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# A copy of a requirements file inside the environment records that it has been installed.
$(VENV)/%.txt: %.txt requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -r $<
	cp $< $@
