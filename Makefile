PYTHON ?= python3
PORT ?= 8000
UV := $(or $(shell command -v uv),.tools/bin/uv)
RUN := $(UV) run --frozen
# Without cached bytecode, each of the many processes that start takes seconds longer.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo up test test-all test-servers test-live test-apart test-alone test-by-api test-long test-matrix bench lint

demo: $(UV)
	$(RUN) backfillwatch up --demo --port $(PORT)

up: $(UV)
	$(RUN) backfillwatch up --port $(PORT)

# Needs no server.
test: $(UV)
	$(RUN) pytest -n auto --maxprocesses 4

# These start private servers themselves. .ci/run installs the programs that they need.
test-all: test-servers test-live test-apart test-long

test-servers: $(UV)
	TEST_ON_POSTGRESQL=1 $(RUN) pytest -m "(servers or both_databases) and not live" -n 2 --dist loadfile --durations=10

# They mirror all of their Airflow by the API, which is far quicker on a fresh one.
BY_API := tests/live/test_without_the_database.py
FOLLOWING := tests/live/test_following.py
LONG := tests/live/test_inferred_ordinals.py tests/live/test_timetables.py

test-live: $(UV)
	TEST_ON_POSTGRESQL=1 $(RUN) pytest -m live tests/live $(addprefix --ignore=,$(BY_API) $(FOLLOWING) $(LONG)) --durations=10

# The live tests that have an Airflow of their own, and so can run beside the others.
test-apart: test-alone test-by-api

test-alone: $(UV)
	TEST_ON_POSTGRESQL=1 $(RUN) pytest -m live --ignore=tests/live --durations=5

test-by-api: $(UV)
	TEST_ON_POSTGRESQL=1 $(RUN) pytest -m live $(BY_API)

# CI has no time for these.
test-long: $(UV)
	TEST_ON_POSTGRESQL=1 $(RUN) pytest -m live $(FOLLOWING)
	TEST_ON_POSTGRESQL=1 $(RUN) pytest -m live $(LONG)

# The live tests on each supported release of Airflow. Older ones need their dependencies as of their day.
RELEASES ?= 3.0.6@2025-09-01 3.1.8@2026-03-15 3.2.1@2026-04-25 3.3.2@2026-12-25 3.4.0@2026-12-26
test-matrix: $(UV)
	status=0; for each in $(RELEASES); do \
		venv="$(CURDIR)/.tools/airflow-$${each%@*}"; \
		scripts/install_airflow.sh $(UV) "$$venv" $${each%@*} $${each#*@} && \
		TEST_AIRFLOW_VENV="$$venv" TEST_ON_POSTGRESQL=1 $(RUN) pytest -v -m live tests/live || status=1; \
	done; exit $$status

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
