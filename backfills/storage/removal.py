"""What goes when a deployment is removed, and how its audit log outlives it."""

from dataclasses import dataclass
from typing import Self

from backfills import wording
from backfills.models import Action, Backfill, DagRun, Deployment, Silence, Subscription, Webhook
from backfills.models.action import ActionState
from backfills.storage.batches import batched

_AUDIENCE = (Subscription, Webhook, Silence)


@dataclass(frozen=True)
class Losses:
    history: dict[str, int]
    """Numbers of rows, by their noun."""
    ordered: list[Backfill]
    unfinished: list[Action]
    subscriptions: list[Subscription]
    webhooks: list[Webhook]
    silences: list[Silence]

    @classmethod
    def of(cls, deployment: Deployment) -> Self:
        return cls(
            history={
                "backfill": deployment.backfills.count(),
                "run": DagRun.objects.filter(dag__deployment=deployment).count(),
                "DAG": deployment.dags.count(),
                "finding": deployment.findings.count(),
                "plan": deployment.plans.count(),
            },
            ordered=list(
                deployment.backfills.filter(is_ordered=True, completed_at=None).select_related("dag").order_by("pk")
            ),
            unfinished=list(deployment.actions.filter(finished_at=None).select_related("dag").order_by("pk")),
            subscriptions=list(Subscription.objects.filter(deployment=deployment).select_related("user", "deployment")),
            webhooks=list(Webhook.objects.filter(deployment=deployment).select_related("deployment")),
            silences=list(Silence.objects.filter(deployment=deployment).select_related("deployment")),
        )

    @property
    def history_text(self) -> str:
        return _counted(self.history) or "nothing so far"

    @property
    def work_text(self) -> str:
        return _counted({"ordered backfill": len(self.ordered), "unfinished action": len(self.unfinished)})


def _counted(numbers: dict[str, int]) -> str:
    return ", ".join(wording.count(number, noun) for noun, number in numbers.items() if number)


def pass_on_audience(deployment: Deployment, successor: Deployment | None) -> None:
    """Hand a deployment's subscriptions, webhooks and silences to its successor.

    With no successor they are deleted: left with no deployment, they would cover every one.
    """
    for model in _AUDIENCE:
        theirs = model.objects.filter(deployment=deployment)
        if successor:
            theirs.update(deployment=successor)
        else:
            theirs.delete()


def keep_audit_log(deployment: Deployment, name: str, cause: str) -> None:
    """End the unfinished actions, and cut all of them loose, with the names of what they were about.

    The caller holds the deployment's lock, and a transaction.
    """
    for action in deployment.actions.filter(finished_at=None):
        if action.message:
            action.add_step(action.message)
        action.finish(
            ActionState.FAILED,
            f"{cause} before this had finished. What it had done, or had just sent to Airflow, stays as it is.",
        )
        action.store()
    for batch in batched(deployment.actions.values_list("pk", flat=True)):
        rows = Action.objects.filter(pk__in=batch)
        actions = list(rows.select_related("dag", "backfill", "plan").defer("dag__stored_definition", "plan__rows"))
        for action in actions:
            action.former_dag, action.former_backfill = action.dag_name, action.backfill_number
            action.former_request = action.plan.typed if action.plan else {}
        Action.objects.bulk_update(actions, ["former_dag", "former_backfill", "former_request"])
        links = dict.fromkeys(("deployment", "dag", "backfill", "plan", "finding"))
        rows.update(former_deployment=name, lease_token=None, leased_until=None, **links)
