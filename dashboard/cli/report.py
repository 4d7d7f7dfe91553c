"""Print the report on a backfill or a chain, for an incident ticket."""

import argparse

from backfills.errors import PlainError
from dashboard.cli.startup import start_django


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backfill", metavar="ID", type=int, help="the number in the address of the backfill's page")
    parser.add_argument("--chain", action="store_true", help="the number is that of a chain")
    parser.add_argument("--format", choices=["markdown", "json"], default="markdown")


def run(arguments: argparse.Namespace) -> int:
    start_django()
    from backfills.linking import chain_report
    from backfills.models import Backfill, Chain
    from backfills.progress import report_text
    from backfills.progress.report import report_of

    if arguments.chain:
        if (chain := Chain.objects.filter(pk=arguments.backfill).first()) is None:
            raise PlainError(
                f"There is no chain {arguments.backfill}. Its id is the number in the address of its page."
            )
        whole = chain_report.report_on(chain)
        print(whole.model_dump_json() if arguments.format == "json" else whole.markdown().rstrip())
        return 0
    backfill = Backfill.objects.select_related("dag", "deployment").filter(pk=arguments.backfill).first()
    if backfill is None:
        raise PlainError(f"There is no backfill {arguments.backfill}. Its id is the number in the address of its page.")
    report = report_of(backfill)
    print(report.model_dump_json() if arguments.format == "json" else report_text.markdown(report).rstrip())
    return 0
