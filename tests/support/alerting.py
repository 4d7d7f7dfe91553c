"""Runs the notify and send loops by hand, on a clock that the test moves."""

from contextlib import contextmanager
from datetime import timedelta

from django.test import override_settings
from django.utils import timezone

from backfills import findings
from backfills.detectors.fault import Fault, Kind, Severity
from backfills.models import Deployment, Mail, Notifier, Subscription
from scheduler.loops import notify
from scheduler.loops.notify import send
from tests.support.smtp import MailServer

SITE = "https://backfills.example.com"


class Post:
    def __init__(self, server):
        self.server = server

    def run(self, **later):
        """One round as of that long from now, then one try of all that can be sent. Returns what arrived."""
        now = timezone.now() + timedelta(**later)
        Notifier.objects.update(due_at=timezone.now())
        for pk in notify.due_ids():
            notify.step(pk, now)
        Mail.objects.pending().update(due_at=timezone.now())
        while due := send.due_ids():
            for pk in due:
                send.step(pk, now)
        return self.server.take()

    def subjects(self, **later):
        return [message["Subject"] for message in self.run(**later)]


@contextmanager
def post_office(**options):
    with (
        MailServer(**options) as server,
        override_settings(
            EMAIL_BACKEND="django.core.mail.backends.smtp.EmailBackend",
            EMAIL_HOST="127.0.0.1",
            EMAIL_PORT=server.port,
            BACKFILLWATCH_URL=SITE,
        ),
    ):
        yield Post(server)


def subscribe(address="ada@example.com", **choices):
    return Subscription.objects.create(address=address, **choices)


def running_backfill(dag="orders", deployment="production"):
    """In a deployment whose history has been read."""
    now = timezone.now()
    home, _ = Deployment.objects.get_or_create(name=deployment, defaults={"mirrored_at": now})
    Notifier.objects.filter(deployment=home, caught_up_at=None).update(caught_up_at=now)
    return home.backfills.create(
        dag=home.dags.get_or_create(name=dag)[0],
        airflow_id=home.backfills.count() + 1,
        **{"from_date": now, "to_date": now, "created_at": now, "max_active_runs": 1, "status": "running"},
    )


def find(backfill, summary="Stuck", kind="stranded_runs", severity="critical", key="", ordinals=()):
    fault = Fault(
        Kind(kind), Severity(severity), summary, ["The evidence."], "The advice.", {"ordinals": ordinals}, key
    )
    stored = backfill.findings.filter(kind=kind, key=key)
    findings.record(fault, stored.first(), dag=backfill.dag, backfill=backfill, now=timezone.now())
    return stored.get()


def resolve(backfill):
    findings.resolve_conditions(backfill, timezone.now())


def acknowledge(finding):
    findings.acknowledge(finding, user="ada", now=timezone.now())
