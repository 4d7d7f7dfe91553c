"""How the web server, the worker and beat start: a fault that a person must mend stops them, in one line."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from backfills.errors import PlainError
from dashboard.runtime import collecting


@contextmanager
def plain_errors(*, exit_status: int) -> Iterator[None]:
    try:
        yield
    except PlainError as error:
        print(f"backfillwatch: {error}", file=sys.stderr)
        sys.exit(exit_status)


def start(*, exit_status: int) -> None:
    import django
    from django.db import OperationalError, connection

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dashboard.settings")
    with plain_errors(exit_status=exit_status):
        django.setup(set_prefix=False)
        logging.captureWarnings(True)
        from dashboard.runtime import schema

        # A database that is down may come back, and then we must be there.
        with suppress(OperationalError):
            if schema.is_behind():
                raise PlainError("backfillwatch's own database is not up to date. Run `backfillwatch prepare` first.")
        connection.close()
    collecting.tune()
