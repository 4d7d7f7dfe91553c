"""What a release stored still opens, and the work that it left is finished."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from tests.upgrade import stored_state

ROOT = Path(__file__).parents[2]


def check_after_upgrade(file, product, **environment):
    """The checks need a Django of their own, with the real settings and a database that no test has migrated."""
    command = [sys.executable, "-m", "pytest", str(Path(__file__).with_name("after_upgrade.py"))]
    command += ["--noconftest", "-c", os.devnull, "--rootdir", str(ROOT), "-p", "no:cacheprovider", "--tb=short"]
    environment |= {"STORED_STATE": str(file), "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    inherited = {name: value for name, value in product.env.items() if not name.startswith("PYTEST_")}
    # Its report is captured, and shown if it fails.
    assert subprocess.run(command, env=inherited | environment, cwd=product.folder, timeout=600).returncode == 0


@pytest.mark.parametrize("release", stored_state.RELEASES)
def test_in_sqlite(release, product):
    file = stored_state.file_of(release, "sqlite")
    product.home.mkdir()
    with closing(sqlite3.connect(product.home / "backfillwatch.sqlite3")) as database:
        database.executescript(stored_state.read(file)["dump"])

    check_after_upgrade(file, product)


@pytest.mark.servers
@pytest.mark.parametrize("release", stored_state.RELEASES)
def test_in_postgresql(release, product, postgres):
    file, url = stored_state.file_of(release, "postgresql"), postgres.new_database()
    with psycopg.connect(url) as database:
        database.execute(stored_state.read(file)["dump"])

    check_after_upgrade(file, product, DATABASE_URL=url)
