"""What each address with an id in it is about. `access` holds a team's members to the rows that are theirs."""

from typing import Any

from backfills.models import Action, Backfill, Chain, Dag, Deployment, Finding, NeverRerun, Plan, Silence
from backfills.models.scoped import ScopedQuerySet

_ROUTES: dict[Any, str] = {
    Backfill: """backfill report report_file control export api:backfill api:runs api:tasks api:report api:progress
        api:report_text api:pause api:resume api:cancel api:retry api:skip api:set_cap api:set_stop_rule api:continue
        api:set_pace""",
    Chain: """chain chain_report chain_report_file chain_control api:chain api:chain_report api:chain_progress
        api:chain_report_text api:pause_chain api:resume_chain api:cancel_chain api:skip_chain api:retry_chain
        api:continue_chain api:pace_chain""",
    Finding: """acknowledge unacknowledge repair rebuild api:finding api:acknowledge api:unacknowledge api:repair
        api:plan_rebuild""",
    Plan: "plan launch api:plan api:plan_runs api:plan_preview api:launch",
    Action: "action answer api:action api:answer",
    Dag: "dag never_rerun allow_rerun link",
    Deployment: "api:deployment",
    NeverRerun: "api:mark",
    Silence: "end_silence api:silence",
}
MODELS = {route: model for model, routes in _ROUTES.items() for route in routes.split()}
# It changes nothing, and must be able to say why a plan cannot be launched.
ONLY_SHOWN = {"api:plan_preview"}
# These go by whose the row is, or name no row.
CHECKED_BY_THEIR_VIEWS = {"activity_file", "mail", "remove_subscription", "api:subscription"}


def named(route: str, arguments: dict[str, Any]) -> tuple[ScopedQuerySet[Any], str, object]:
    """The row that an address names, what such a row is called, and its id or name."""
    model = MODELS[route]
    lookup, value = (
        ("name", arguments["name"]) if "name" in arguments else ("pk", arguments.get("pk", arguments.get("id")))
    )
    return model.objects.filter(**{lookup: value}), model._meta.verbose_name, value
