"""Checks the DAG pattern of a subscription, webhook or silence against the DAGs that we know."""

from fnmatch import fnmatchcase

from backfills.models import Dag, Deployment


def mismatch(pattern: str, deployment: Deployment | None) -> str:
    """Say that the pattern matches no DAG, and the likely cause. Empty if it matches one."""
    if not pattern:
        return ""
    dags = deployment.dags.all() if deployment else Dag.objects.all()
    names = list(dags.order_by("name").values_list("name", flat=True))
    if any(fnmatchcase(name, pattern) for name in names):
        return ""
    fact = f"“{pattern}” matches no DAG{f' of {deployment}' if deployment else ''}."
    if any(separator in pattern for separator in ",;| "):
        return f"{fact} It takes one pattern, not a list: add one for each DAG, or use *."
    if not names:
        return f"{fact} No DAG has been read yet."
    if near := next((name for name in names if fnmatchcase(name.lower(), pattern.lower())), None):
        return f"{fact} Letter case counts: there is {near}."
    return f"{fact} It must match a whole DAG id, and * stands for any text."
