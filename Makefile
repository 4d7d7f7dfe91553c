PYTHON ?= python3
PORT ?= 8000
UV := $(or $(shell command -v uv),.tools/bin/uv)
RUN := $(UV) run --frozen

.PHONY: demo up test test-all lint

demo: $(UV)
	$(RUN) backfillwatch up --demo --port $(PORT)

up: $(UV)
	$(RUN) backfillwatch up --port $(PORT)

# Needs no server.
test: $(UV)
	$(RUN) pytest

# Needs PostgreSQL, Redis and Chromium installed; it starts private servers and a real Airflow itself.
test-all: $(UV)
	TEST_ON_POSTGRESQL=1 $(RUN) pytest -m "" --durations=10

lint: $(UV)
	$(UV) lock --check
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

.tools/bin/uv:
	$(PYTHON) scripts/fetch_uv.py
