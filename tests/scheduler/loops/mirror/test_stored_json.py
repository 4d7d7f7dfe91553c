"""What the mirror keeps as JSON still opens when another release has written more keys, or fewer."""

from backfills.models import Deployment
from backfills.planning.definition import Definition
from backfills.planning.timetable import Timetable
from scheduler.loops.mirror.cursor import Cursor

RELEASED_CURSOR = {
    "is_fresh": True,
    "surveyed_at": 0.0,
    "log_id": 0,
    "log_time": "",
    "newest_run_id": 0,
    "swept_run_id": 0,
    "is_first_sweep": True,
    "is_log_forbidden": False,
    "dags_read_at": 0.0,
    "dags_to_list": [],
    "swept_dag": "",
    "dag_swept_at": 0.0,
}
LATER = {"from_a_later_release": [1]}


def test_an_empty_cursor_is_fresh_and_is_stored_with_every_released_key():
    assert Cursor.from_stored({}).to_stored().items() >= RELEASED_CURSOR.items()


def test_a_cursor_takes_positional_arguments():
    assert Cursor(False, 2.5, log_id=7) == Cursor(is_fresh=False, surveyed_at=2.5, log_id=7)


def test_the_mirror_goes_on_from_a_cursor_and_setbacks_with_other_keys(fake):
    setbacks = {"tasks/orders": {"retry_at": 2**40} | LATER, "runs/orders": LATER}
    Deployment.objects.update(cursor={"is_fresh": False} | LATER, setbacks=setbacks)

    fake.sync()

    deployment = Deployment.objects.get()
    assert deployment.cursor.items() >= LATER.items()
    assert deployment.cursor["surveyed_at"] > 0
    assert (deployment.error, deployment.setbacks) == ("", {})


def test_a_definition_ignores_unknown_keys_of_its_timetable():
    stored = {"timetable": {"cron": "0 0 * * *"} | LATER} | LATER
    assert Definition.from_json(stored) == Definition(timetable=Timetable(cron="0 0 * * *"))
