"""Test a connection to Airflow and save it. For a name that exists, change what is given."""

import argparse
import os
import sys
from dataclasses import replace

from backfills.errors import PlainError
from dashboard.cli.startup import confirm, read_file, start_django
from scheduler.airflow import releases


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="what to call this Airflow, such as production")
    parser.add_argument("--database", metavar="URL", help="Airflow's sql_alchemy_conn, as it stands")
    parser.add_argument("--database-env", metavar="VAR", help="the same, from an environment variable")
    parser.add_argument("--no-database", action="store_true", help="forget the database, and use the API alone")
    parser.add_argument("--api", metavar="URL", help="the address of Airflow's UI and REST API")
    parser.add_argument("--username", metavar="U", help="a user of the API")
    parser.add_argument("--password-env", metavar="VAR", help="the variable that holds that user's password")
    parser.add_argument("--token-env", metavar="VAR", help="the variable that holds a bearer token")
    parser.add_argument("--ca-file", metavar="FILE", help="a PEM file with the CA that signed the API's certificate")
    parser.add_argument("--watch-only", action=argparse.BooleanOptionalAction, help="never change this Airflow")
    parser.add_argument("--yes", action="store_true", help="if an address is of another Airflow, go on without asking")


def run(arguments: argparse.Namespace) -> int:
    start_django()
    from scheduler.connecting import AnotherAirflow, Connection, save

    given = Connection(
        name=arguments.name,
        database_url=arguments.database or _secret(arguments.database_env, "--database-env"),
        api_url=arguments.api,
        api_username=arguments.username,
        api_password=_secret(arguments.password_env, "--password-env"),
        api_token=_secret(arguments.token_env, "--token-env"),
        api_ca=read_file(arguments.ca_file).decode(errors="replace") if arguments.ca_file else None,
        is_from_shell=True,
        is_watch_only=arguments.watch_only,
        drops_database=arguments.no_database,
    )
    try:
        deployment, caveat = save(given)
    except AnotherAirflow as question:
        print(question, file=sys.stderr)
        confirm("Go on?", yes=arguments.yes)
        deployment, caveat = save(
            replace(given, accepts_another_airflow=True, keeps_history=not question.starts_afresh)
        )
    address = deployment.database_label or deployment.api_url
    print(caveat or f"Connected {deployment.name}: Airflow {deployment.airflow_version} at {address}")
    for note in filter(None, (releases.notice(deployment.airflow_version), *deployment.missing_rights.values())):
        print(f"Note: {note}", file=sys.stderr)
    return 0


def _secret(variable: str | None, flag: str) -> str | None:
    if variable is None:
        return None
    if value := os.environ.get(variable):
        return value
    # The name is not repeated: people pass the secret itself here by mistake.
    raise PlainError(f"The variable named by {flag} is not set. Give the name of a variable, not its value.")
