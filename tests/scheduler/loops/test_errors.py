import httpx
import pytest

from backfills.models import ErrorSearch, TaskTry
from backfills.progress import failures
from scheduler.loops import errors


@pytest.fixture
def search(fake):
    """For the logs of three failed runs. The stand-in has none, so each that is reached is "gone"."""
    fake.failing = None
    backfill = fake.launch(to_date="2025-01-03")
    for run in fake.airflow.runs.values():
        fake.airflow.start(run)
        fake.airflow.end(run, "failed")
    fake.sync()
    for place in backfill.runs.order_by("ordinal"):
        TaskTry.objects.create(dag_run=place.dag_run, task_id="load", try_number=1, state="failed", is_current=True)
    return failures.ask_for_errors(backfill)


def lines_after_a_step(search):
    errors.step(search.pk)
    return list(TaskTry.objects.order_by("pk").values_list("error", flat=True))


@pytest.mark.parametrize(("fault", "told"), [(500, "answered 500"), (httpx.ReadTimeout("timed out"), "timed out")])
def test_one_unreadable_log_does_not_hold_up_the_others(fake, search, fault, told):
    for _ in range(2):
        fake.airflow.fail("01-01.*/logs/", before=fault)

    first, *others = lines_after_a_step(search)

    assert first.startswith("Its log could not be read") and told in first
    assert others == ["Its log is gone"] * 2 and not ErrorSearch.objects.exists()


def test_a_log_that_fails_once_is_asked_for_again(fake, search):
    fake.airflow.fail("/logs/", before=502)
    assert lines_after_a_step(search) == ["Its log is gone"] * 3


@pytest.mark.parametrize(("path", "status"), [(".", 503), ("/logs/", 403), ("/logs/", 429)])
def test_a_failure_of_the_whole_api_is_blamed_on_no_log(fake, search, path, status):
    fake.airflow.refused[path] = status

    assert lines_after_a_step(search) == [""] * 3
    assert ErrorSearch.objects.get().problem
