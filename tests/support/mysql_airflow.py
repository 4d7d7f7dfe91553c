"""Has a real Airflow make its tables in MySQL."""

from pathlib import Path

import pymysql

from dashboard.demo.local_airflow import LocalAirflow
from dashboard.runtime.supervisor import Supervisor

LOCAL_SETTINGS = """
import sys
import pymysql.converters

pymysql.converters.DateTime2literal = pymysql.converters.escape_datetime
sys.modules.update({"MySQLdb": pymysql, "MySQLdb.converters": pymysql.converters})
"""


def migrate(url, home):
    # Airflow insists on mysqlclient, which needs a compiler. Its config folder lends it our PyMySQL in that name.
    (home / "config").mkdir(parents=True)
    (home / "config/pymysql").symlink_to(Path(pymysql.__file__).parent)
    (home / "config/airflow_local_settings.py").write_text(LOCAL_SETTINGS)
    # Migrating never uses the asynchronous connection, whose driver is missing too.
    options = {"DATABASE__SQL_ALCHEMY_CONN_ASYNC": f"sqlite+aiosqlite:///{home}/unused.db"}
    with Supervisor() as supervisor:
        url = url.replace("mysql://", "mysql+pymysql://")
        airflow = LocalAirflow(supervisor, home, home / "dags", database_url=url, options=options)
        if not airflow.is_installed:
            airflow.install()
        airflow.migrate()
