"""Copy the embedded database and its secret key into a new data folder. It is safe while `up` runs."""

import argparse
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from backfills.errors import PlainError
from dashboard.config import environment


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="must not exist yet")


def run(arguments: argparse.Namespace) -> int:
    """Make the backup. Django is left out: a backup taken just before an upgrade must not be what migrates."""
    if os.environ.get("DATABASE_URL"):
        raise PlainError("DATABASE_URL is set, so the data is in PostgreSQL. Back it up with pg_dump.")
    database, folder = environment.existing_database(), Path(arguments.folder).expanduser()
    key = environment.home() / "secret_key"
    has_key = key.exists() and not os.environ.get("BACKFILLWATCH_SECRET_KEY")
    try:
        if folder.exists():
            raise PlainError(f"{folder} exists. Name a new folder.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Renamed when whole, so that half a backup never passes for one.
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder.parent) as scratch:
            draft = Path(scratch) / "backup"
            draft.mkdir(mode=0o700)
            with closing(sqlite3.connect(database)) as source, closing(sqlite3.connect(draft / database.name)) as copy:
                source.backup(copy)
            if has_key:
                shutil.copy(key, draft)
            draft.rename(folder)
    except (OSError, sqlite3.Error) as error:
        raise PlainError(f"Cannot back up to {folder}: {getattr(error, 'strerror', None) or error}.") from None
    about_key = "It holds the secret key, so keep it private." if has_key else "Keep BACKFILLWATCH_SECRET_KEY with it."
    print(f"Backed up to {folder}. {about_key}")
    return 0
