from collections.abc import Collection
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Self

from django.db import models
from django.utils import timezone

from backfills.models.leased import Leased
from backfills.models.scoped import ScopedQuerySet
from backfills.rights import Rights, Role
from backfills.storage import sealing
from backfills.storage.bulk import Among

STALE_AFTER = timedelta(seconds=30)
API_CHECKED_EVERY = timedelta(minutes=1)


class ApiState(StrEnum):
    WORKS = "works"
    LINKS_ONLY = "links_only"
    """It wants credentials, and we have none."""
    FAILS = "fails"


@dataclass(frozen=True, repr=False)
class Credentials:
    database_url: str = ""
    password: str = ""
    token: str = ""


class DeploymentQuerySet(ScopedQuerySet["Deployment"]):
    def scoped(self, rights: Rights, role: Role) -> Self:
        return self.filter(rights.deployments(role))


class Deployment(Leased):
    """One Airflow. Its lease is the mirror's."""

    name = models.SlugField(max_length=60, unique=True)
    database_label = models.CharField("database", max_length=500, blank=True, editable=False)
    api_url = models.CharField("API address", max_length=500, blank=True)
    api_username = models.CharField("API user", max_length=250, blank=True)
    api_ca = models.TextField("CA certificate", blank=True)
    is_watch_only = models.BooleanField(default=False)
    sealed_credentials = models.TextField(blank=True, editable=False)
    is_demo = models.BooleanField(default=False, editable=False)
    starting_note = models.CharField(max_length=200, blank=True, editable=False)

    airflow_version = models.CharField(max_length=20, blank=True, editable=False)
    mirrored_at = models.DateTimeField(null=True, editable=False)
    clock_offset = models.DurationField(default=timedelta, editable=False)
    history_starts_at = models.DateTimeField(
        null=True, editable=False, help_text="Set if Airflow has runs that are too old to be mirrored."
    )
    reading_note = models.CharField(max_length=200, blank=True, editable=False)
    error = models.TextField(blank=True, editable=False)
    api_state = models.CharField("API state", max_length=20, blank=True, editable=False, help_text="Empty if untested.")
    api_error = models.TextField("API error", blank=True, editable=False)
    missing_rights = models.JSONField(
        default=dict, editable=False, help_text="A sentence for each thing that the API account may not do."
    )
    api_check_due_at = models.DateTimeField(default=timezone.now, editable=False)
    unread_note = models.TextField(
        blank=True, default="", editable=False, help_text="What of it cannot be read while the rest can, and why."
    )
    setbacks = models.JSONField(default=dict, editable=False, help_text="Failed requests about one DAG.")
    cursor = models.JSONField(default=dict, editable=False)
    revision = models.PositiveBigIntegerField(default=0, editable=False)

    objects = DeploymentQuerySet.as_manager()

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    @property
    def credentials(self) -> Credentials:
        return Credentials(**sealing.unseal(self.sealed_credentials) if self.sealed_credentials else {})

    @credentials.setter
    def credentials(self, value: Credentials) -> None:
        self.sealed_credentials = sealing.seal(asdict(value))

    @property
    def is_stale(self) -> bool:
        if self.mirrored_at is None:
            return bool(self.error)
        return bool(self.error) or timezone.now() - self.mirrored_at > STALE_AFTER * (2 if self.is_api_only else 1)

    @property
    def is_api_only(self) -> bool:
        return bool(self.api_url) and not self.database_label

    @property
    def has_usable_api(self) -> bool:
        """Whether there is an API to ask, and not only an address for links."""
        return bool(self.api_url) and self.api_state != ApiState.LINKS_ONLY

    @property
    def is_being_removed(self) -> bool:
        # The note spares every other deployment the query.
        return bool(self.starting_note) and hasattr(self, "removal")

    @property
    def is_log_forbidden(self) -> bool:
        return bool(self.cursor.get("is_log_forbidden"))

    @property
    def is_behind_as_a_replica(self) -> bool:
        """Whether its data is stale although it has just been read, because its database is a replica that lags."""
        lag = timedelta(seconds=self.cursor.get("replica_lag_seconds", 0))
        return bool(self.mirrored_at and timedelta() < timezone.now() - self.mirrored_at - STALE_AFTER <= lag)

    @property
    def lacks_tasks(self) -> bool:
        return bool(self.cursor.get("lacks_tasks"))

    @property
    def can_choose_version(self) -> bool:
        """Whether a re-run can be told which version of its DAG to use. Airflow 3.0 always takes the latest."""
        return self.airflow_version != "3.0"

    @property
    def write_refusal(self) -> str:
        """Why nothing may be changed in this Airflow, if that is so."""
        if self.is_being_removed:
            return "This deployment is being removed, so nothing can be created or changed in it."
        if self.is_watch_only:
            return f"{self.name} is watch-only, so nothing can be created or changed in it."
        if not self.api_url:
            return f"{self.name} has no API address, so nothing can be created or changed in it."
        if self.api_state == ApiState.LINKS_ONLY:
            return f"{self.name} has no API credentials, so nothing can be created or changed in it."
        return ""

    def airflow_now(self) -> datetime:
        return timezone.now() + self.clock_offset

    def lock(self) -> None:
        """Wait for, and then hold off, the deployment's other transactions. It is the first lock that any takes."""
        list(Deployment.objects.filter(pk=self.pk).select_for_update(no_key=True).values("pk"))

    def touch(self) -> None:
        """The released name of `mark_changed`."""
        self.mark_changed()

    def mark_changed(self) -> None:
        """Tell open pages that something of this deployment has changed."""
        Deployment.objects.filter(pk=self.pk).update(revision=models.F("revision") + 1)

    def mark_backfills_changed(self, backfill_pks: Collection[int]) -> None:
        """Tell open pages that these backfills of it have changed."""
        if backfill_pks:
            self.mark_changed()  # First, as everywhere: locks taken in another order can deadlock.
            self.backfills.filter(Among("id", backfill_pks)).update(revision=models.F("revision") + 1)
