from backfills.models.action import Action
from backfills.models.alert import Alert, Heartbeat, Notifier, Telling
from backfills.models.audience import OptOut, Silence, Subscription, Webhook
from backfills.models.backfill import Backfill
from backfills.models.backfill_run import BackfillRun
from backfills.models.chain import Chain, Need, TriggeredRun
from backfills.models.dag import Dag
from backfills.models.dag_run import DagRun
from backfills.models.deployment import Credentials, Deployment
from backfills.models.error_search import ErrorSearch
from backfills.models.finding import Finding
from backfills.models.inquiry import Inquiry
from backfills.models.link import ChangedDate, Link, LinkEnd, LinkWatch, StaleDate
from backfills.models.log_event import LogEvent
from backfills.models.mail import Mail
from backfills.models.never_rerun import NeverRerun
from backfills.models.outline import Outline
from backfills.models.plan import Plan
from backfills.models.pruning import Pruning
from backfills.models.task_try import TaskTry
from backfills.models.tasks import TaskBlock, TaskColumn
from backfills.models.team import Team

__all__ = [
    "Action",
    "Alert",
    "Backfill",
    "BackfillRun",
    "Chain",
    "ChangedDate",
    "Credentials",
    "Dag",
    "DagRun",
    "Deployment",
    "ErrorSearch",
    "Finding",
    "Heartbeat",
    "Inquiry",
    "Link",
    "LinkEnd",
    "LinkWatch",
    "LogEvent",
    "Mail",
    "Need",
    "NeverRerun",
    "Notifier",
    "OptOut",
    "Outline",
    "Plan",
    "Pruning",
    "Silence",
    "StaleDate",
    "Subscription",
    "TaskBlock",
    "TaskColumn",
    "TaskTry",
    "Team",
    "Telling",
    "TriggeredRun",
    "Webhook",
]
