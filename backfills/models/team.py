import re

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models

from backfills.rights import Area, Grant, Role


class Team(models.Model):
    """People who hold a role over some DAGs."""

    LISTS = ("deployments", "dag_patterns", "dag_tags", "dag_owners", "provider_groups")

    name = models.CharField(max_length=100, unique=True)
    role = models.CharField(max_length=10, choices=[(each.label,) * 2 for each in (Role.VIEWER, Role.OPERATOR)])
    # By name: were a link to a deployment deleted with it, the team would be left with every other one.
    deployments = models.JSONField(default=list, blank=True)
    dag_patterns = models.JSONField("DAG patterns", default=list, blank=True)
    dag_tags = models.JSONField("DAG tags", default=list, blank=True)
    dag_owners = models.JSONField("DAG owners", default=list, blank=True)
    provider_groups = models.JSONField(default=list, blank=True)
    members = models.ManyToManyField(settings.AUTH_USER_MODEL, blank=True, related_name="teams")

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    def clean(self) -> None:
        if odd := [each for each in self.dag_patterns if not re.fullmatch(r"[\w.*?-]+", each)]:
            text = f"“{odd[0]}” is no pattern. Each is one DAG id, in which * stands for any text and ? for one letter."
            raise ValidationError({"dag_patterns": text})

    @property
    def grant(self) -> Grant:
        parts = (self.deployments, self.dag_patterns, self.dag_tags, self.dag_owners)
        return Grant(self.name, Role[self.role.upper()], Area(*map(tuple, parts)))

    @property
    def scope_text(self) -> str:
        chosen = [*self.dag_patterns, *(f"tag {each}" for each in self.dag_tags)]
        chosen += [f"owner {each}" for each in self.dag_owners]
        return f"{', '.join(chosen) or 'every DAG'} · {', '.join(self.deployments) or 'every deployment'}"
