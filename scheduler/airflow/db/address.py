"""Reads the address of Airflow's database as people paste it, and keeps its password out of sight."""

import re
from pathlib import Path
from urllib.parse import quote, quote_plus

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from backfills.errors import PlainError

_SETTING_NAME = re.compile(r"^(?:-\s*|export\s+)?[\w.]*sql_alchemy_conn\w*\s*[=:]", re.IGNORECASE)
_WRAPPING = " \t\r\n\ufeff\u00a0\u200b'\"`“”‘’"
_OPTIONS = re.compile(r"\?(?=[a-z_]+=)")
_HOST = re.compile(r"[\w.\-:%,/]*")
_SECRET_OPTIONS = ("password", "sslpassword")
_MYSQL_TLS_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")
# How drivers other than mysqlclient ask for a mode, strictest first.
_MYSQL_TLS_FLAGS = {
    "ssl_verify_identity": "VERIFY_IDENTITY",
    "ssl_check_hostname": "VERIFY_IDENTITY",
    "ssl_verify_cert": "VERIFY_CA",
    "ssl_disabled": "DISABLED",
}
_MYSQL_OPTIONS = ("unix_socket", "connect_timeout", "ssl_mode", "ssl_ca", "ssl_cert", "ssl_key")
_EXAMPLE = "It should look like postgresql://user:password@host:5432/airflow or sqlite:////path/airflow.db."


class DatabaseAddress:
    """The address of an Airflow database, from the text that someone pasted."""

    def __init__(self, pasted: str) -> None:
        self.url = _normalise(_parse(pasted))

    def __repr__(self) -> str:
        return f"DatabaseAddress({self.label})"

    @property
    def is_sqlite(self) -> bool:
        return self.url.drivername == "sqlite"

    @property
    def is_mysql(self) -> bool:
        return self.url.get_backend_name() == "mysql"

    @property
    def label(self) -> str:
        """Where the database is, without any credential."""
        if self.is_sqlite:
            return f"sqlite:///{self.url.database}"
        return f"{self.url.get_backend_name()}://{self.server}/{self.url.database or ''}"

    @property
    def server(self) -> str:
        host = self.url.host or ", ".join(self.url.normalized_query.get("host", ())) or "localhost"
        return f"{host}:{self.url.port}" if self.url.port else str(host)

    def reveal(self) -> str:
        return self.url.render_as_string(hide_password=False)

    def redact(self, text: str) -> str:
        secrets = [self.url.password, *(self.url.query.get(option) for option in _SECRET_OPTIONS)]
        for secret in map(str, filter(None, secrets)):
            for spelling in (secret, quote(secret, safe=""), quote_plus(secret)):
                text = text.replace(spelling, "***")
        return text


def _parse(pasted: str) -> URL:
    text = _SETTING_NAME.sub("", pasted.strip(_WRAPPING)).strip(_WRAPPING)
    if not text:
        raise PlainError(f"The database address is empty. {_EXAMPLE}")
    if any(character in text for character in "\0\r\n"):
        raise PlainError("The database address must be one line of text.")
    # airflow.cfg doubles each percent sign.
    text = re.sub(r"%%(?=[0-9a-fA-F]{2})", "%", text)
    try:
        url = make_url(_escape_at_signs(text))
    except (ArgumentError, ValueError):
        url = None
    # The text is not repeated, as it may hold a password.
    if url is None or not _HOST.fullmatch(url.host or ""):
        raise PlainError(f"That is not a database address. {_EXAMPLE}")
    return url


def _escape_at_signs(text: str) -> str:
    """The last @ before the options ends the password, which may hold any character unescaped."""
    if text.startswith("sqlite"):
        return text
    location, *options = _OPTIONS.split(text, maxsplit=1)
    login, at, server = location.rpartition("@")
    return "?".join([login.replace("@", "%40") + at + server, *(each.replace("@", "%40") for each in options)])


def _normalise(url: URL) -> URL:
    backend = url.drivername.partition("+")[0].lower()
    if url.password == "***":
        raise PlainError("The password in this address is masked as ***. Put the real one in its place.")
    if backend == "mysql":
        return _for_pymysql(url)
    if backend in ("postgresql", "postgres"):
        if "ssl" in url.query:  # asyncpg's name for sslmode
            url = url.update_query_dict({"sslmode": str(url.query["ssl"])}).difference_update_query(["ssl"])
        return url.set(drivername="postgresql+psycopg")
    if backend == "sqlite":
        if not url.database or url.database == ":memory:":
            raise PlainError(f"The SQLite address names no file. {_EXAMPLE}")
        # Absolute, because workers need not run in the folder where the address was given.
        return URL.create("sqlite", database=str(Path(url.database).expanduser().absolute()))
    raise PlainError(f"backfillwatch reads PostgreSQL, MySQL and SQLite, and this address is for {backend}.")


def _for_pymysql(url: URL) -> URL:
    """Each MySQL driver has options of its own. Only those that say where and how safely to connect are kept."""
    given = {name: values[-1] for name, values in url.normalized_query.items()}
    options = {name: given[name] for name in _MYSQL_OPTIONS if name in given}
    # PyMySQL would hand these to the socket, whose errors are not the driver's.
    if not 0 < (url.port or 3306) < 65536 or not _is_host_name(url.host or ""):
        raise PlainError("The MySQL address has an impossible host name or port.")
    if not url.database:
        raise PlainError("The MySQL address names no database. It should end like host:3306/airflow.")
    if not re.fullmatch("[1-9][0-9]{0,3}", options.get("connect_timeout", "1")):
        raise PlainError("connect_timeout must be a whole number of seconds, from 1 to 9999.")
    # Dropping one of these could leave the connection less safe than was asked for.
    if any(name.startswith(("ssl", "tls")) for name in given.keys() - options.keys() - _MYSQL_TLS_FLAGS.keys()):
        raise PlainError("Of MySQL's TLS options, backfillwatch takes ssl_mode, ssl_ca, ssl_cert and ssl_key.")
    flagged = (mode for flag, mode in _MYSQL_TLS_FLAGS.items() if given.get(flag, "").lower() in ("1", "true", "yes"))
    implied = "VERIFY_CA" if "ssl_ca" in options else "REQUIRED" if "ssl_cert" in options else ""
    if mode := options.get("ssl_mode", "").upper() or next(flagged, implied):
        if mode not in _MYSQL_TLS_MODES:
            raise PlainError(f"ssl_mode must be one of {', '.join(_MYSQL_TLS_MODES)}.")
        options["ssl_mode"] = mode
    username, password = given.get("user", url.username), given.get("password", url.password)
    return url.set(drivername="mysql+pymysql", username=username, password=password, query=options)


def _is_host_name(host: str) -> bool:
    try:
        host.encode("idna")
    except UnicodeError:
        return False
    return True
