"""The base of the querysets whose rows a person may see or operate by the DAGs that they concern."""

from typing import Self, TypeVar

from django.db import models

from backfills.rights import Rights, Role, rights_of

Row = TypeVar("Row", bound=models.Model)


class ScopedQuerySet(models.QuerySet[Row]):
    def visible_to(self, user: object) -> Self:
        return self.allowed_to(user, Role.VIEWER)

    def operable_by(self, user: object) -> Self:
        return self.allowed_to(user, Role.OPERATOR)

    def allowed_to(self, user: object, role: Role) -> Self:
        rights = rights_of(user)
        return self.all() if rights.holds_everywhere(role) else self.scoped(rights, role)

    def scoped(self, rights: Rights, role: Role) -> Self:
        """The rows on which rights that do not hold everywhere give a role. By default, a row goes by its `dag`."""
        return self.filter(dag__in=rights.dags(role))
