import pytest

from backfills.errors import PlainError
from scheduler.airflow.db.address import DatabaseAddress

PLAIN = "postgresql+psycopg://airflow:pw@db:5432/airflow"


@pytest.mark.parametrize(
    "pasted",
    [
        "postgresql://airflow:pw@db:5432/airflow",
        "postgres://airflow:pw@db:5432/airflow",
        "postgresql+psycopg2://airflow:pw@db:5432/airflow",
        "postgresql+asyncpg://airflow:pw@db:5432/airflow",
        "  'postgresql://airflow:pw@db:5432/airflow' \r\n",
        "\ufeff“postgresql://airflow:pw@db:5432/airflow”",
        "sql_alchemy_conn = postgresql+psycopg2://airflow:pw@db:5432/airflow",
        'export AIRFLOW__DATABASE__SQL_ALCHEMY_CONN="postgresql://airflow:pw@db:5432/airflow"',
        "    AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql://airflow:pw@db:5432/airflow",
    ],
)
def test_it_is_taken_as_pasted(pasted):
    assert DatabaseAddress(pasted).reveal() == PLAIN


@pytest.mark.parametrize(
    ("typed", "password"),
    [
        ("p%40ss", "p@ss"),
        ("p%%40ss", "p@ss"),
        ("p@ss", "p@ss"),
        ("a/b?c#d:e f", "a/b?c#d:e f"),
        ("a@b/c", "a@b/c"),
    ],
)
def test_awkward_passwords_survive_and_stay_hidden(typed, password):
    address = DatabaseAddress(f"postgresql://airflow:{typed}@db/airflow?sslmode=require")

    assert DatabaseAddress(address.reveal()).url.password == password
    assert address.label == "postgresql://db/airflow"
    assert address.redact(f"bad {password}") == "bad ***"


def test_options_are_kept_and_a_password_among_them_is_hidden():
    address = DatabaseAddress("postgresql+asyncpg://db/airflow?ssl=require&password=hunter2")

    assert address.url.query["sslmode"] == "require"
    assert "hunter2" not in address.label + repr(address) + address.redact("hunter2")


@pytest.mark.parametrize(
    "pasted",
    [
        "postgresql://db:5432/airflow?user=me@corp&password=hunter2",
        "postgresql://db:5432/airflow?user=me&password=a@hunter2",
        "postgresql://me:hunter2@db:5432/airflow?application_name=me@corp",
    ],
)
def test_an_at_sign_among_the_options_does_not_change_the_host(pasted):
    assert DatabaseAddress(pasted).label == "postgresql://db:5432/airflow"


@pytest.mark.parametrize("driver", ["", "+mysqldb", "+mysqlconnector", "+pymysql", "+aiomysql"])
def test_any_mysql_driver_is_taken(driver):
    address = DatabaseAddress(f"sql_alchemy_conn = mysql{driver}://airflow:p@ss@db:3306/airflow?charset=utf8")

    assert address.reveal() == "mysql+pymysql://airflow:p%40ss@db:3306/airflow"
    assert address.label == "mysql://db:3306/airflow"


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("ssl_mode=required", {"ssl_mode": "REQUIRED"}),
        ("ssl_ca=ca.pem", {"ssl_mode": "VERIFY_CA", "ssl_ca": "ca.pem"}),
        ("ssl_verify_cert=true&ssl_verify_identity=True", {"ssl_mode": "VERIFY_IDENTITY"}),
        ("ssl_disabled=false", {}),
        ("local_infile=1&init_command=DO+1&read_default_file=my.cnf&connect_timeout=9", {"connect_timeout": "9"}),
    ],
)
def test_only_mysql_options_about_the_connection_are_kept(options, kept):
    address = DatabaseAddress(f"mysql://airflow:pw@db/airflow?{options}")
    assert address.url.query == DatabaseAddress(address.reveal()).url.query == kept


def test_a_relative_sqlite_path_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert DatabaseAddress("sqlite+aiosqlite:///my airflow.db").label == f"sqlite:///{tmp_path}/my airflow.db"


@pytest.mark.parametrize(
    ("pasted", "cause"),
    [
        ("''", "is empty"),
        ("airflow:hunter2@db/airflow", "not a database address"),
        ("postgresql://airflow:hunter2@db:port/airflow", "not a database address"),
        ("postgresql://airflow:***@db/airflow", "masked"),
        ("mysql://airflow:***@db/airflow", "masked"),
        ("mysql://airflow:hunter2@db..corp/airflow", "impossible host"),
        ("mysql://airflow:hunter2@db:99999/airflow", "impossible host"),
        ("mysql://airflow:hunter2@db", "names no database"),
        ("mysql://airflow:hunter2@db/airflow?ssl_mode=maybe", "must be one of"),
        ("mysql://airflow:hunter2@db/airflow?ssl=true", "TLS options"),
        ("mysql://airflow:hunter2@db/airflow?connect_timeout=soon", "whole number"),
        ("oracle://airflow:hunter2@db/airflow", "is for oracle"),
        ("postgresql://airflow:p@hunter2@db /airflow", "not a database address"),
        ("sqlite://", "names no file"),
        ("postgresql://airflow:hunter2@db/airflow\nexecutor = Local", "one line"),
    ],
)
def test_a_bad_address_is_explained_without_being_repeated(pasted, cause):
    with pytest.raises(PlainError, match=cause) as raised:
        DatabaseAddress(pasted)
    assert "hunter2" not in str(raised.value)
