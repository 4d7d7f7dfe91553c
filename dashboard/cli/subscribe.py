"""Mail an address every alert from warning up."""

import argparse
import sys

from backfills.errors import PlainError
from dashboard.cli.startup import deployment_named, start_django


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("email", metavar="EMAIL")
    parser.add_argument("--deployment", metavar="NAME", help="only this one")
    parser.add_argument("--dag", metavar="PATTERN", default="", help="only these DAGs, such as 'orders_*'")
    parser.add_argument("--tag", default="", help="only the DAGs with this tag")
    parser.add_argument("--owner", default="", help="only the DAGs of this owner")
    levels = ["info", "warning", "critical"]
    parser.add_argument("--severity", choices=levels, default="warning", help="the least (default %(default)s)")
    parser.add_argument("--remove", action="store_true", help="stop all alert mail to the address instead")


def run(arguments: argparse.Namespace) -> int:
    start_django()
    from django.conf import settings
    from django.core.exceptions import ValidationError

    from backfills.alerts import patterns, recipients
    from backfills.models import Subscription

    address = arguments.email.strip().lower()
    subscription = Subscription(address=address, dag_pattern=arguments.dag, least_severity=arguments.severity)
    subscription.dag_tag, subscription.dag_owner = arguments.tag.strip(), arguments.owner.strip()
    if arguments.deployment:
        subscription.deployment = deployment_named(arguments.deployment)
    try:
        subscription.full_clean()
    except ValidationError as error:
        if "dag_pattern" in error.message_dict:
            raise PlainError("The DAG pattern is longer than any DAG id.") from None
        if error.message_dict.keys() & {"dag_tag", "dag_owner"}:
            raise PlainError("The tag or the owner is longer than any that Airflow has.") from None
        raise PlainError("That is not an email address. It should look like name@example.com.") from None

    if arguments.remove:
        recipients.unsubscribe(address)
        print(f"{address} gets no more alerts.")
        return 0
    state = "now" if recipients.subscribe(subscription) else "already"
    print(f"{address} is {state} subscribed, from {arguments.severity} up.")
    if mismatch := patterns.scope_mismatch(subscription):
        print(f"Warning: {mismatch}", file=sys.stderr)
    if not settings.EMAIL_HOST:
        print("EMAIL_URL is not set here. Unless the worker has it, mail is kept in the dashboard and not sent.")
    return 0
