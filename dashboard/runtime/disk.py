"""Recognises a full disk, whose errors would otherwise look like any other."""

import errno
import shutil

from dashboard.config import environment

# Less than this does not hold one large transaction.
LEAST_FREE_BYTES = 10_000_000
DATABASE_IS_FULL = "The disk of backfillwatch's own database is full. Free some space there."
_POSTGRESQL_DISK_FULL = "53100"


def problem(error: BaseException | None = None) -> str:
    """Names the full disk, if that of the data folder is full or `error` comes from one."""
    home = environment.home()
    if home.exists() and (free := shutil.disk_usage(home).free) < LEAST_FREE_BYTES:
        return f"The disk of backfillwatch's data folder is full: {free / 1e6:.1f} MB are left. Free some space there."
    cause = error and (error.__cause__ or error)
    if (
        getattr(cause, "sqlite_errorname", "") == "SQLITE_FULL"
        or getattr(cause, "sqlstate", "") == _POSTGRESQL_DISK_FULL
    ):
        return DATABASE_IS_FULL
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
        return "A disk that backfillwatch writes to is full. Free some space there."
    return ""
