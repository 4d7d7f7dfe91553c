"""What the frame of every page needs: who may do what, and whether the loops are alive."""

from django import template
from django.utils import timezone

from backfills.rights import Role, rights_of
from dashboard.auth.access import may_use
from dashboard.runtime import liveness

register = template.Library()

register.filter("may", may_use)


@register.filter
def operates(user: object, dag_pk: int) -> bool:
    """For a list whose rows are of different DAGs."""
    return rights_of(user).holds(Role.OPERATOR, dag_pk)


@register.filter
def sees_every_dag(user: object) -> bool:
    return rights_of(user).holds_everywhere(Role.VIEWER)


@register.inclusion_tag("parts/loops.html")
def loops_banner() -> dict[str, liveness.LoopStatus]:
    return {"loops": liveness.loops(timezone.now())}
