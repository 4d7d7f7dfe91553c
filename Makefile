PYTHON ?= python3
PORT ?= 8000
UV := $(or $(shell command -v uv),.tools/bin/uv)
RUN := $(UV) run --frozen

.PHONY: demo up test test-all bench lint

demo: $(UV)
	$(RUN) backfillwatch up --demo --port $(PORT)

up: $(UV)
	$(RUN) backfillwatch up --port $(PORT)

# Needs no server.
test: $(UV)
	$(RUN) pytest -n auto --maxprocesses 4

# Needs PostgreSQL, Redis and Chromium installed; it starts private servers and a real Airflow itself.
test-all: $(UV)
	TEST_ON_POSTGRESQL=1 $(RUN) pytest -m "not live and not bench" -n auto --maxprocesses 4
	TEST_ON_POSTGRESQL=1 $(RUN) pytest -m live --durations=10

# Needs PostgreSQL installed; prints each figure beside its baseline.
bench: $(UV)
	TEST_ON_POSTGRESQL=1 $(RUN) pytest -m bench -s -q tests/benchmarks

lint: $(UV)
	$(UV) lock --check
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

.tools/bin/uv:
	$(PYTHON) scripts/fetch_uv.py
