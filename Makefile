PYTHON ?= python3
PORT ?= 8000
UV := $(or $(shell command -v uv),.tools/bin/uv)
RUN := $(UV) run --frozen
# Without cached bytecode, each of the many processes that start takes seconds longer.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo up test test-all test-servers test-live test-apart test-alone test-by-api test-long test-manual
.PHONY: test-production test-matrix screenshots bench lint

demo: $(UV)
	$(RUN) backfillwatch up --demo --port $(PORT)

up: $(UV)
	$(RUN) backfillwatch up --port $(PORT)

# Needs no server.
test: $(UV)
	$(RUN) pytest -n auto --maxprocesses 4

# These start private servers themselves. .ci/run installs the programs that they need.
test-all: test-servers test-live test-apart test-long test-manual test-production

test-servers: $(UV)
	TEST_ON_POSTGRESQL=1 $(RUN) pytest -m "(servers or both_databases) and not live" -n 2 --dist loadfile --durations=10

# The first two mirror all of their Airflow by the API, which is far quicker on a fresh one.
BY_API := tests/live/test_without_the_database.py
FOLLOWING := tests/live/test_following.py
LONG := tests/live/test_inferred_ordinals.py tests/live/test_timetables.py

test-live: $(UV)
	TEST_ON_POSTGRESQL=1 $(RUN) pytest -m live tests/live $(addprefix --ignore=,$(BY_API) $(FOLLOWING) $(LONG)) --durations=10

# The live tests that have an Airflow of their own, and so can run beside the others.
test-apart: test-alone test-by-api

test-alone: $(UV)
	TEST_ON_POSTGRESQL=1 $(RUN) pytest -m live --ignore=tests/live --ignore=tests/manual --durations=5

test-by-api: $(UV)
	TEST_ON_POSTGRESQL=1 $(RUN) pytest -m live $(BY_API)

# CI has no time for these.
test-long: $(UV)
	TEST_ON_POSTGRESQL=1 $(RUN) pytest -m live $(FOLLOWING)
	TEST_ON_POSTGRESQL=1 $(RUN) pytest -m live $(LONG)

# The live tests on each supported release of Airflow. Older ones need their dependencies as of their day.
# `make -j 2` runs two releases at a time.
RELEASES ?= 3.0.6@2025-09-01 3.1.8@2026-03-15 3.2.1@2026-04-25 3.3.2@2026-12-25 3.4.0@2026-12-26
test-matrix: $(UV)
	$(MAKE) --keep-going --output-sync $(addprefix live-on-,$(RELEASES))

live-on-%:
	scripts/install_airflow.sh $(UV) "$(CURDIR)/.tools/airflow-$*" $(subst @, ,$*)
	TEST_AIRFLOW_VENV="$(CURDIR)/.tools/airflow-$*" TEST_ON_POSTGRESQL=1 $(RUN) pytest -v -m live tests/live

# Airflow as companies run it. Its Celery provider cannot import Celery 5.7.
RELEASE ?= 3.3.2@2026-12-25
test-production: $(UV)
	scripts/install_airflow.sh $(UV) "$(CURDIR)/.tools/production-$(RELEASE)" $(subst @, ,$(RELEASE)) \
		$(addprefix apache-airflow-providers-,celery fab redis) 'celery<5.7'
	TEST_AIRFLOW_VENV="$(CURDIR)/.tools/production-$(RELEASE)" TEST_ON_POSTGRESQL=1 $(RUN) pytest -m production tests/production

# Runs the commands of the README and of docs/jobs on a demo. CI has no time for it.
test-manual: $(UV)
	$(RUN) pytest -m live tests/manual --durations=10

# Needs Chromium, and a fresh demo on PORT whose password is in BACKFILLWATCH_ADMIN_PASSWORD. It does the jobs there.
screenshots: $(UV)
	$(RUN) python scripts/screenshots.py --url http://127.0.0.1:$(PORT)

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
