"""Checks the DAG pattern of a subscription, webhook or silence against the DAGs that we know."""

from fnmatch import fnmatchcase

from backfills import wording
from backfills.hiding import screen
from backfills.models import Dag, Deployment
from backfills.models.audience import Scope


def mismatch(pattern: str, deployment: Deployment | None, *, accepts_stale: bool = False) -> str:
    """Say that the pattern matches no current DAG, and the likely cause. Empty if it matches one."""
    if not pattern:
        return ""
    dags = deployment.dags.all() if deployment else Dag.objects.all()
    rows = dags.order_by("name").values_list("pk", "name", "is_stale")
    known = [(name, is_stale) for pk, name, is_stale in rows if not screen().hides(pk)]
    if matches := [(name, is_stale) for name, is_stale in known if fnmatchcase(name, pattern)]:
        if accepts_stale or not all(is_stale for _, is_stale in matches):
            return ""
        stale = wording.names(list(dict(matches)))
        return f"“{pattern}” matches only {stale}, which Airflow does not list as current: deleted, or stale."
    names = [name for name, _ in known]
    fact = f"“{pattern}” matches no DAG{f' of {deployment}' if deployment else ''}."
    if any(separator in pattern for separator in ",;| "):
        return f"{fact} It takes one pattern, not a list: add one for each DAG, or use *."
    if not names:
        return f"{fact} No DAG has been read yet."
    if near := next((name for name in names if fnmatchcase(name.lower(), pattern.lower())), None):
        return f"{fact} Letter case counts: there is {near}."
    return f"{fact} It must match a whole DAG id, and * stands for any text."


def scope_mismatch(scope: Scope) -> str:
    """The same for all that a subscription, webhook or silence says of DAGs."""
    if (text := mismatch(scope.dag_pattern, scope.deployment)) or not (scope.dag_tag or scope.dag_owner):
        return text
    dags = Dag.objects.defer("stored_definition")
    if any(scope.covers_dag(dag) and not screen().hides(dag.pk) for dag in dags):
        return ""
    return "No DAG fits its tag and owner. Each takes one whole name, and letter case counts."
