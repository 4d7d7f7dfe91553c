"""Turns a database driver's failure into a sentence that names the cause."""

import re
from collections.abc import Iterable
from pathlib import Path

from backfills.errors import PlainError
from scheduler.airflow.db.address import DatabaseAddress


class DatabaseUnreadable(PlainError):
    """Airflow's database cannot be read, for the cause that the message names."""


# A failed connection attempt carries no SQLSTATE, so its text is all there is to go by.
_CONNECTION_CAUSES = (
    ("password authentication failed", "Wrong password or user name for the database at {server}."),
    ("no password supplied", "The database at {server} needs a password, and the address has none."),
    (r'role ".*" does not exist', "The database at {server} has no such user."),
    ("not permitted to log in", "This user is not permitted to log in to the database at {server}."),
    (r'database ".*" does not exist', "The database named in the address does not exist on {server}."),
    ("permission denied for database", "Missing grant: this user needs CONNECT on the database."),
    ("pg_hba.conf", "The database at {server} does not admit this user from this host (pg_hba.conf)."),
    ("resolve host|translate host name", "Cannot reach {server}: the host name is unknown."),
    ("connection refused", "Cannot reach {server}: the connection was refused."),
    ("timeout|timed out", "Cannot reach {server}: it did not answer in time."),
    ("unreachable|no route to host|no such file", "Cannot reach {server}."),
)
# By MySQL's error number.
MYSQL_DENIALS = (1142, 1143)
_MYSQL_TIMEOUTS = (1205, 3024)
_MYSQL_CAUSES = {
    # MySQL does not tell a user who has no grant in a database whether it exists.
    1044: "Missing grant, or no such database: this user may read nothing in the database named in the address.",
    1045: "Wrong password or user name for the database at {server}.",
    1049: "The database named in the address does not exist on {server}.",
    1130: "The database at {server} does not admit this user from this host.",
    3118: "This user is not permitted to log in to the database at {server}.",
}
_MYSQL_CONNECTION_CAUSES = (
    ("certificate verify failed", "The certificate of the database at {server} is not trusted. Check ssl_ca."),
    ("name or service not known|name resolution|nodename nor", "Cannot reach {server}: the host name is unknown."),
    *_CONNECTION_CAUSES,
)


def explain(error: BaseException, address: DatabaseAddress, timeout: float) -> DatabaseUnreadable:
    text = " ".join(str(error).split())
    if address.is_sqlite:
        known = _sqlite(text, address, timeout)
    else:
        known = (_mysql if address.is_mysql else _postgresql)(error, text, address, timeout)
    return DatabaseUnreadable(known or f"Cannot read {address.label}: {address.redact(text)[:300]}")


def _too_slow(timeout: float) -> str:
    return f"Airflow's database took more than {timeout:g} s to answer a query."


def _postgresql(error: BaseException, text: str, address: DatabaseAddress, timeout: float) -> str | None:
    sqlstate = getattr(error, "sqlstate", None)
    if sqlstate == "57014":
        return _too_slow(timeout)
    if sqlstate == "42501":
        return f"Missing grant: {text}."
    return _by_text(_CONNECTION_CAUSES, text, address)


def mysql_number(error: BaseException | None) -> int:
    return error.args[0] if error and error.args and isinstance(error.args[0], int) else 0


def _mysql(error: BaseException, text: str, address: DatabaseAddress, timeout: float) -> str | None:
    number = mysql_number(error)
    if number in _MYSQL_TIMEOUTS:
        return _too_slow(timeout)
    if number in MYSQL_DENIALS:
        # The server's own sentence names the user.
        table = re.search(r"table '(\w+)'", text)
        return f"Missing grant: this user needs SELECT on {table[1] if table else 'a table'}."
    if number in _MYSQL_CAUSES:
        return _MYSQL_CAUSES[number].format(server=address.server)
    return _by_text(_MYSQL_CONNECTION_CAUSES, text, address)


def _by_text(causes: Iterable[tuple[str, str]], text: str, address: DatabaseAddress) -> str | None:
    for pattern, cause in causes:
        if re.search(pattern, text, re.IGNORECASE):
            return cause.format(server=address.server)
    return None


def _sqlite(text: str, address: DatabaseAddress, timeout: float) -> str | None:
    path = Path(address.url.database or "")
    if "unable to open" in text or "readonly database" in text:
        try:
            path.stat()
        except FileNotFoundError:
            return f"The SQLite file {path} does not exist."
        except OSError:
            pass
        return f"Cannot open {path}: it must be a file that this user may read, in a folder it may write."
    if "not a database" in text:
        return f"{path} is not a SQLite database."
    if "interrupted" in text or "locked" in text:
        return _too_slow(timeout)
    return None
