"""What the frame of every page needs: who may do what, and whether the loops are alive."""

from django import template
from django.utils import timezone

from dashboard.auth.access import may_use
from dashboard.runtime import liveness

register = template.Library()

register.filter("may", may_use)


@register.inclusion_tag("parts/loops.html")
def loops_banner() -> dict[str, liveness.LoopStatus]:
    return {"loops": liveness.loops(timezone.now())}
