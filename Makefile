PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-all lint

demo: .venv/requirements.txt
	$(BIN)/python generate.py --ckpt bundled --spec --prompt "Once upon a time"
	$(BIN)/python generate.py --ckpt bundled --spec --prompt "在深夜，"
	$(BIN)/python generate.py --ckpt bundled --compare --prompt "Once upon a time" --engine torch
	$(BIN)/python generate.py --ckpt bundled --compare --prompt "Once upon a time" --engine fused
	@echo
	@echo "In model.py, a pass over five tokens takes hardly longer than over one, so every accepted draft saves time."
	@echo "The fused engine has no such idle time left in so small a model. It is much faster, and drafts gain it nothing."

test: .venv/requirements-dev.txt
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

test-slow: .venv/requirements-dev.txt
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m slow

test-all: test test-slow

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# A copy of a requirements file inside .venv records that it has been installed.
.venv/%.txt: %.txt requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r $<
	cp $< $@
