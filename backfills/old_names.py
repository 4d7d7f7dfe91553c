"""Keeps each released Python name importable from where it was. Using an old one gives a DeprecationWarning.

To move or rename something that has been released, add a line to `MOVED`. The product uses only new names.
"""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# From a module, or a "module:name", to its new module, with ":name" if that has changed too.
MOVED = {
    "backfills.alerts.letters": "backfills.alerts.messages",
    "backfills.alerts.letters:Letter": "backfills.alerts.messages:Message",
    "backfills.alerts.rounds": "backfills.alerts.dispatcher",
    "backfills.alerts.rounds:Round": "backfills.alerts.dispatcher:Dispatcher",
    "backfills.batches": "backfills.storage.batches",
    "backfills.blind_spots": "backfills.progress.blind_spots",
    "backfills.bulk": "backfills.storage.bulk",
    "backfills.coverage": "backfills.progress.coverage",
    "backfills.failures": "backfills.progress.failures",
    "backfills.outcomes": "backfills.progress.outcomes",
    "backfills.outlines": "backfills.progress.outlines",
    "backfills.pace": "backfills.progress.forecast",
    "backfills.planning.facts:Remark": "backfills.planning.facts:PlanIssue",
    "backfills.records:WholeBackfill": "backfills.records:BackfillSnapshot",
    "backfills.repairs:preview": "scheduler.loops.act.repair_preview:preview",
    "backfills.resealing": "backfills.storage.resealing",
    "backfills.retention": "backfills.storage.retention",
    "backfills.sealing": "backfills.storage.sealing",
    "backfills.status": "backfills.progress.status",
    "backfills.summary": "backfills.progress.summary",
    "backfills.surroundings": "backfills.progress.wait_evidence",
    "backfills.surroundings:Machinery": "backfills.progress.wait_evidence:AirflowHealth",
    "backfills.surroundings:Standing": "backfills.progress.wait_evidence:WaitEvidence",
    "backfills.waiting": "backfills.progress.waiting",
    "dashboard.access": "dashboard.auth.access",
    "dashboard.access:Gate": "dashboard.auth.access:AccessMiddleware",
    "dashboard.admin_config": "dashboard.config.admin_config",
    "dashboard.admin_site": "dashboard.auth.admin_site",
    "dashboard.alert_admin": "dashboard.admin.alerts",
    "dashboard.alert_urls": "dashboard.config.alert_urls",
    "dashboard.cli:COMMANDS": "dashboard.cli.entry",
    "dashboard.demo:DAGS": "dashboard.demo.startup",
    "dashboard.demo:NAME": "dashboard.demo.startup",
    "dashboard.demo:begin": "dashboard.demo.startup",
    "dashboard.demo:forget_start": "dashboard.demo.startup",
    "dashboard.environment": "dashboard.config.environment",
    "dashboard.forms": "dashboard.views.forms",
    "dashboard.logs": "dashboard.config.logs",
    "dashboard.mail_settings": "dashboard.config.mail_settings",
    "dashboard.middleware": "dashboard.config.middleware",
    "dashboard.moving": "dashboard.runtime.moving",
    "dashboard.pulse": "dashboard.runtime.liveness",
    "dashboard.pulse:Loops": "dashboard.runtime.liveness:LoopStatus",
    "dashboard.schema": "dashboard.runtime.schema",
    "dashboard.serving": "dashboard.runtime.serving",
    "dashboard.supervisor": "dashboard.runtime.supervisor",
    "dashboard.throttling": "dashboard.auth.throttling",
    "dashboard.urls": "dashboard.config.urls",
    "dashboard.views.plans:dag_details": "dashboard.views.new_backfill:dag_details",
    "dashboard.views.plans:new_backfill": "dashboard.views.new_backfill:new_backfill",
    "scheduler.access:Reader": "scheduler.airflow.reading:Reader",
    "scheduler.access:reader_of": "scheduler.loops.mirror.released:reader_of",
    "scheduler.airflow.address": "scheduler.airflow.db.address",
    "scheduler.airflow.api_reader": "scheduler.airflow.api.reader",
    "scheduler.airflow.api_reader.inference": "scheduler.airflow.api.inference",
    "scheduler.airflow.api_reader.inference:Held": "scheduler.airflow.api.inference:KnownRun",
    "scheduler.airflow.api_reader.layouts": "scheduler.airflow.api.layouts",
    "scheduler.airflow.api_reader.rows": "scheduler.airflow.api.rows",
    "scheduler.airflow.api_reader.tasks": "scheduler.airflow.api.tasks",
    "scheduler.airflow.api_reader:MOST_TICKS": "scheduler.airflow.api.layout_finder:MOST_TICKS",
    "scheduler.airflow.api_reader:TOO_YOUNG_FOR_A_PURGE": "scheduler.airflow.api.layout_finder:TOO_YOUNG_FOR_A_PURGE",
    "scheduler.airflow.causes": "scheduler.airflow.db.causes",
    "scheduler.airflow.client": "scheduler.airflow.api.client",
    "scheduler.airflow.client:BackfillOrder": "scheduler.airflow.api.client:CreateBackfill",
    "scheduler.airflow.database": "scheduler.airflow.db.reader",
    "scheduler.airflow.deadline": "scheduler.airflow.api.deadline",
    "scheduler.airflow.definitions": "scheduler.airflow.db.definitions",
    "scheduler.airflow.engines": "scheduler.airflow.db.engines",
    "scheduler.airflow.links": "scheduler.airflow.api.links",
    "scheduler.airflow.logs": "scheduler.airflow.api.logs",
    "scheduler.airflow.rest": "scheduler.airflow.api.rest",
    "scheduler.airflow.schema": "scheduler.airflow.db.schema",
    "scheduler.airflow.staging": "scheduler.airflow.db.staging",
    "scheduler.airflow.surroundings": "scheduler.airflow.db.wait_evidence",
    "scheduler.airflow.surroundings:Surroundings": "scheduler.airflow.db.wait_evidence:DatabaseWaitEvidence",
    "scheduler.airflow.tokens": "scheduler.airflow.api.tokens",
    "scheduler.loops.act.job:Ask": "scheduler.loops.act.job:NeedsAnswer",
    "scheduler.loops.act.job:Wait": "scheduler.loops.act.job:RetryLater",
    "scheduler.loops.act:HANDLERS": "scheduler.loops.act.loop",
    "scheduler.loops.act:LONGEST_OUTAGE": "scheduler.loops.act.loop",
    "scheduler.loops.act:LONGEST_PAUSE": "scheduler.loops.act.loop",
    "scheduler.loops.mirror.api_look": "scheduler.loops.mirror.api_changes",
    "scheduler.loops.mirror.api_look:ApiLook": "scheduler.loops.mirror.released:ApiLook",
    "scheduler.loops.mirror.api_look:MOST_BY_ID": "scheduler.loops.mirror.api_runs:MOST_BY_ID",
    "scheduler.loops.mirror.cycle:Cycle": "scheduler.loops.mirror.released:Cycle",
    "scheduler.loops.mirror.cycle:DEFINITIONS_PER_CYCLE": "scheduler.loops.mirror.definitions",
    "scheduler.loops.mirror.cycle:SUM_REST": "backfills.progress.summary:REST",
    "scheduler.loops.mirror.look": "scheduler.loops.mirror.database_changes",
    "scheduler.loops.mirror.look:Look": "scheduler.loops.mirror.released:Look",
    "scheduler.loops.mirror.manners": "scheduler.loops.mirror.polling_policy",
    "scheduler.loops.mirror.manners:Manners": "scheduler.loops.mirror.polling_policy:PollingPolicy",
    "scheduler.loops.mirror.manners:manners_for": "scheduler.loops.mirror.polling_policy:polling_policy_for",
    "scheduler.loops.mirror.ordinals:store_ordinals": "scheduler.loops.mirror.released",
    "scheduler.loops.mirror.ordinals:unlinked_places": "scheduler.loops.mirror.ordinals:unlinked_runs",
    "scheduler.loops.mirror.tries:FirstRead": "scheduler.loops.mirror.released",
    "scheduler.loops.mirror.tries:MISMATCHES_PER_CYCLE": "scheduler.loops.mirror.mismatches",
    "scheduler.loops.mirror.tries:reread_unsettled": "scheduler.loops.mirror.mismatches",
    "scheduler.loops.mirror.tries:review_mismatches": "scheduler.loops.mirror.mismatches",
    "scheduler.loops.mirror.whole": "scheduler.loops.mirror.full_read",
    "scheduler.loops.mirror.whole:WholeReads": "scheduler.loops.mirror.full_read:FullRead",
    "scheduler.loops.mirror:AFTER_FAILURE": "scheduler.loops.mirror.loop",
    "scheduler.loops.mirror:FEW_RUNS": "scheduler.loops.mirror.loop",
    "scheduler.loops.mirror:LONGEST_WAIT_FOR_LEASE_SECONDS": "scheduler.loops.mirror.loop",
    "scheduler.loops.notify.channels:HTTP_TIMEOUT_SECONDS": "scheduler.loops.notify.channels.webhook",
    "scheduler.loops.notify.channels:LONGEST_WEBHOOK_TEXT": "scheduler.loops.notify.channels.webhook",
    "scheduler.loops.notify.channels:call": "scheduler.loops.notify.channels.webhook",
    "scheduler.loops.notify.channels:message_of": "scheduler.loops.notify.channels.email",
    "scheduler.loops.notify.channels:payload_of": "scheduler.loops.notify.channels.webhook",
    "scheduler.loops.notify:BETWEEN_ROUNDS": "scheduler.loops.notify.loop",
    "scheduler.loops.notify:LONGEST_QUIET_REST": "scheduler.loops.notify.loop",
    "scheduler.loops.release.releaser:FEW_IN_FLIGHT": "scheduler.loops.release.observer",
    "scheduler.loops.release.releaser:SUMMING_SHARE": "scheduler.loops.release.state",
    "scheduler.loops.release.releaser:SUM_AT_LEAST_EVERY": "scheduler.loops.release.state",
    "scheduler.loops.release.releaser:Stage": "scheduler.loops.release.sender",
    "scheduler.loops.release:AFTER_FAILURE": "scheduler.loops.release.loop",
    "scheduler.loops.release:LONGEST_PAUSE_SECONDS": "scheduler.loops.release.loop",
    "scheduler.loops.release:LONGEST_STAY_SECONDS": "scheduler.loops.release.loop",
    "scheduler.loops.release:PAUSE_PER_QUIET_SECOND": "scheduler.loops.release.loop",
    "scheduler.loops.release:SHORTEST_PAUSE_SECONDS": "scheduler.loops.release.loop",
    "scheduler.planner.periods:Lister": "scheduler.planner.periods:DateLister",
    "scheduler.planner:dag_facts": "scheduler.planner.drafting",
    "scheduler.planner:paused_backfill_run_ids": "scheduler.planner.drafting",
}
_CHANGED_MODULES = {old.partition(":")[0] for old in MOVED}


class _Forwarder(ModuleType):
    """A module that passes its old names on, whether they are read or set."""

    def __getattr__(self, name: str) -> Any:
        if f"{self.__name__}.{name}" in MOVED:
            return import_module(f"{self.__name__}.{name}")
        if target := _target(self.__name__, name):
            return getattr(*target)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if not isinstance(value, _Forwarder) and (target := _target(self.__name__, name)):
            vars(self).setdefault("_overridden", {}).setdefault(name, getattr(*target))
            setattr(*target, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        """Undoes a setting, as pytest and `mock.patch` expect of a name that the module does not hold itself."""
        if name in vars(self).get("_overridden", ()) and (target := _target(self.__name__, name)):
            setattr(*target, vars(self)["_overridden"].pop(name))
        else:
            super().__delattr__(name)


def _target(module: str, name: str) -> tuple[ModuleType, str] | None:
    """Where an old name now is, after warning of it. None for a name that has not moved."""
    new = MOVED.get(f"{module}:{name}") or MOVED.get(module)
    if not new or name.startswith("__"):
        return None
    new_module, _, new_name = new.partition(":")
    new_name = new_name or name
    if not hasattr(found := import_module(new_module), new_name):
        return None
    warnings.warn(f"{module}.{name} is now {new_module}.{new_name}.", DeprecationWarning, stacklevel=3)
    return found, new_name


class _Loader(SourceFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Forwarder(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if self.name not in MOVED:
            super().exec_module(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _CHANGED_MODULES:
            return None
        if name in MOVED:
            is_package = any(old.startswith(f"{name}.") for old in MOVED)
            return ModuleSpec(name, _Loader(name, ""), is_package=is_package)
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())
