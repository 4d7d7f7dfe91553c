"""What a wait leaves to be asked of Airflow's API: the dates in a sensor's log, and why a task does not start."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta

from django.db.models import F
from django.utils import timezone

from backfills.models import Backfill, Deployment, Inquiry
from backfills.progress import inquiries, task_waits
from backfills.progress.inquiries import Question
from backfills.progress.wait_evidence import Awaited, WaitEvidence
from backfills.records import RUNNING
from backfills.storage.bulk import Among
from scheduler.airflow.gathering import Running, sensors_to_follow

MOST_TASKS_ASKED_ABOUT = 3
ASKED_AGAIN_AFTER = timedelta(seconds=30)
# A log that has not named the dates by its first read seldom does later, and can be long.
LOG_READ_AGAIN_AFTER = timedelta(minutes=5)
# An answer that was not renewed is of a wait that is over.
ANSWER_HOLDS_FOR = 3 * ASKED_AGAIN_AFTER
# By then a sensor has written what it looks for.
FIRST_LOOK = timedelta(seconds=10)

TaskKey = tuple[str, str]
"""A run's id and a task's."""


class WaitInquiries:
    """The inquiries on the running runs of one deployment's unfinished backfills."""

    def __init__(self, deployment: Deployment, backfills: Collection[Backfill]) -> None:
        self._can_ask = deployment.has_usable_api
        self._stored: dict[int, dict[tuple[str, str, str, int], Inquiry]] = defaultdict(dict)
        rows = Inquiry.objects.filter(Among("backfill", [each.pk for each in backfills]), dag_run__state=RUNNING)
        for each in rows.annotate(run_id=F("dag_run__run_id")).order_by("try_number") if self._can_ask else ():
            self._stored[each.backfill_id][each.topic, each.run_id, each.task_id, each.try_number] = each

    def answers(self, backfill: Backfill) -> tuple[dict[TaskKey, Awaited], dict[TaskKey, Sequence[str]]]:
        """What its sensors wait for, and Airflow's reasons for not starting its tasks."""
        awaited, unmet = {}, {}
        for (topic, run_id, task_id, _), each in self._stored[backfill.pk].items():
            answer = each.answer
            if answer.awaited:
                awaited[run_id, task_id] = answer.awaited
            is_fresh = each.answered_at and timezone.now() - each.answered_at < ANSWER_HOLDS_FOR
            if topic == Inquiry.Topic.DEPENDENCIES and is_fresh and not answer.problem:
                unmet[run_id, task_id] = answer.lines
        return awaited, dict(unmet)

    def questions(
        self, found: Mapping[Backfill, tuple[WaitEvidence, Sequence[Running]]], now: datetime
    ) -> list[tuple[Backfill, str, Question]]:
        """What is to be asked now, each with its run's id."""
        due = []
        for backfill, (evidence, running) in found.items() if self._can_ask else ():
            runs = {each.run_id: run for each, run in zip(running, evidence.running, strict=True)}
            sensors = [
                (Inquiry.Topic.LOG, run_id, task)
                for run_id, task in sensors_to_follow(evidence, runs)
                if task.state == "up_for_reschedule"
                or (task.state == RUNNING and now - (task.since or now) > FIRST_LOOK)
            ]
            unexplained = [
                (Inquiry.Topic.DEPENDENCIES, run_id, task)
                for run_id, run in runs.items()
                for task in task_waits.unexplained_tasks(run, evidence, now)
            ]
            for topic, run_id, task in (*sensors, *unexplained[:MOST_TASKS_ASKED_ABOUT]):
                if _is_to_be_asked(self._stored[backfill.pk].get((topic, run_id, task.task_id, task.try_number))):
                    due.append((backfill, run_id, Question(topic, task.task_id, task.map_index, task.try_number)))
        return due

    def ask(self, questions: Sequence[tuple[Backfill, str, Question]]) -> None:
        for backfill, run_id, question in questions:
            if run := backfill.dag.runs.filter(run_id=run_id, removed_at=None).first():
                inquiries.ask(backfill, run, question, unless_answered_since=timezone.now())


def _is_to_be_asked(earlier: Inquiry | None) -> bool:
    if earlier is None:
        return True
    rest = LOG_READ_AGAIN_AFTER if earlier.topic == Inquiry.Topic.LOG else ASKED_AGAIN_AFTER
    is_old = earlier.answered_at is not None and timezone.now() - earlier.answered_at > rest
    return is_old and not (earlier.is_due or earlier.answer.awaited)
