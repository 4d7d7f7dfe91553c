from collections.abc import Mapping
from typing import Any

from django.db.models import Model


def assign(row: Model, values: Mapping[str, Any]) -> list[str]:
    """Set fields without saving. Returns the names of those that changed, for `update_fields`."""
    changed = [name for name, value in values.items() if getattr(row, name) != value]
    for name in changed:
        setattr(row, name, values[name])
    return changed
