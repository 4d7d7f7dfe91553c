"""Mark a task that must not run twice for a date, take its mark away, or list a DAG's marks."""

import argparse

from backfills.errors import PlainError
from dashboard.cli.startup import deployment_named, shell_user, start_django


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the deployment")
    parser.add_argument("dag", metavar="DAG")
    parser.add_argument("task", metavar="TASK", nargs="?", help="a task id, a group or a glob")
    change = parser.add_mutually_exclusive_group().add_argument
    change("--reason", metavar="TEXT", default="", help="such as 'it mails the customers'")
    change("--remove", action="store_true", help="allow re-runs of the task again")


def run(arguments: argparse.Namespace) -> int:
    start_django()
    from backfills import never_rerun

    dag = deployment_named(arguments.name).dags.filter(name=arguments.dag).first()
    if dag is None:
        raise PlainError(
            f"No DAG {arguments.dag} has been read from {arguments.name}. Check its spelling, or run sync."
        )
    if arguments.remove:
        never_rerun.unmark(dag, arguments.task or "", user=shell_user())
    elif arguments.task is not None or arguments.reason:
        never_rerun.mark(dag, arguments.task or "", arguments.reason, user=shell_user())
    lines = [f"{mark.task_id}: {mark.reason} ({mark.created_by})" for mark in dag.never_rerun.all()]
    print(*lines or [f"No task of {dag.name} is marked “never re-run”."], sep="\n")
    return 0
