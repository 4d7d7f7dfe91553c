"""What we have mirrored of a deployment, as a witness of which Airflow that is."""

from backfills.models import DagRun, Deployment
from backfills.records import Origin
from scheduler.airflow.marks import SAMPLE_SIZE, BackfillMark, Mark, RunMark


class History:
    def __init__(self, deployment: Deployment) -> None:
        self._backfills = deployment.backfills.of_origin(Origin.NATIVE)
        self._runs = DagRun.objects.filter(dag__deployment=deployment)

    def sample(self) -> list[Mark]:
        """Marks from the stored history.

        Both ends: a purge leaves only the newest, and a backup may hold only the oldest.
        """
        backfills = self._backfills.values_list("airflow_id", "created_at")
        runs = self._runs.exclude(queued_at=None).values_list("dag__name", "run_id", "queued_at", "start_date")
        marks: list[Mark] = []
        for sign in ("-", ""):
            marks += map(BackfillMark._make, backfills.order_by(f"{sign}created_at")[: SAMPLE_SIZE // 2])
            marks += map(RunMark._make, runs.order_by(f"{sign}queued_at")[: SAMPLE_SIZE // 2])
        return list(dict.fromkeys(marks))

    def has(self, mark: Mark) -> bool:
        if isinstance(mark, BackfillMark):
            return self._backfills.filter(airflow_id=mark.airflow_id, created_at=mark.created_at).exists()
        runs = self._runs.filter(dag__name=mark.dag_id, run_id=mark.run_id)
        return any(mark.is_stamped(*times) for times in runs.values_list("queued_at", "start_date"))

    def exists(self) -> bool:
        return self._backfills.exists() or self._runs.exists()
