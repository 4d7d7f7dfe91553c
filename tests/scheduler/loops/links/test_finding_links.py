"""Links and their date rules, as they are found in Airflow and as people correct them."""

import pytest

from backfills.errors import PlainError
from backfills.linking import links
from backfills.models import Action, Link
from scheduler.access import client_of
from tests.support.contract import check_what_a_sensor_shows
from tests.support.fake_airflow import DAY, day
from tests.support.fake_pipeline import HOUR, shop

both_ways = pytest.mark.parametrize("by_api", [False, True], ids=["by database", "by API"])


def told():
    return {str(link): [f"{each.text} {each.how}" for each in link.strands] for link in Link.objects.all()}


@both_ways
def test_a_sensors_rule_is_learned_from_its_logs_and_says_so(pipeline, by_api):
    def build(airflow):
        airflow.add("clicks", HOUR, until=3)
        airflow.add("daily", until=3, reads={"clicks": [-number * HOUR for number in range(24)]})

    pipeline(build, by_api=by_api)

    assert told() == {
        "clicks → daily": [
            "wait_clicks reads publish: 24 dates, from the same date to 23 hours later. "
            "Learned from what its sensor looked for on 3 dates."
        ]
    }


@pytest.mark.parametrize(
    ("days", "has_logs", "why"),
    [(0, True, "has not run yet"), (2, True, "only one date"), (6, False, "logs do not say")],
)
def test_a_rule_that_cannot_be_learned_is_asked_for_and_never_taken_as_zero(pipeline, days, has_logs, why):
    def build(airflow):
        airflow.add("staging")
        airflow.add("mart", until=days, reads={"staging": [DAY]}).has_logs = has_logs

    rig = pipeline(build)

    (strand,) = Link.objects.get().strands
    assert strand.rule is None and why in strand.how
    (blocker,) = rig.blockers(with_downstream="yes")
    assert blocker.code == "unknown_rule" and "staging → mart" in blocker.text
    assert "unknown_rule" in [each.code for each in rig.plan().warning_remarks]


def test_a_rule_is_learned_once_the_sensor_has_run_enough_and_no_log_is_read_twice(pipeline):
    def build(airflow):
        airflow.add("staging")
        airflow.add("mart", until=2, reads={"staging": [DAY]})

    rig = pipeline(build)
    rig.airflow.dags["mart"].has_run(day(3))
    rig.sync()

    assert str(Link.objects.get().strands[0].rule) == "1 day earlier"
    of_real_tasks = [each for each in rig.airflow.requests if "checks_its_rights" not in each]
    assert sum("/logs/" in each for each in of_real_tasks) == 2


def test_markers_triggers_and_assets_are_found_with_their_tasks(pipeline):
    def build(airflow):
        asset = {"name": "orders", "uri": "s3://orders"}
        marker = {"task_type": "ExternalTaskMarker", "external_dag_id": "marked", "external_task_id": "build"}
        trigger = {"task_type": "TriggerDagRunOperator", "trigger_dag_id": "triggered"}
        airflow.add("staging", prepare=trigger, publish={"outlets": [{"__type": "asset", "__var": asset}]}, tidy=marker)
        for name in ("marked", "triggered", "scheduled"):
            airflow.add(name)
        condition = {"__type": "asset_all", "objects": [{"__type": "asset", **asset}]}
        airflow.dags["scheduled"].timetable = {
            "__type": "AssetTriggeredTimetable",
            "__var": {"asset_condition": condition},
        }

    pipeline(build)

    assert told() == {
        "staging → marked": ["build reads tidy: the same date. Its marker names the same date."],
        "staging → triggered": ["Airflow runs it after prepare. A task triggers it."],
        "staging → scheduled": ["Airflow runs it after publish. It is scheduled on asset orders."],
    }


def test_a_link_goes_with_its_sensor_unless_it_was_declared(pipeline):
    rig = pipeline()
    links.declare(rig.deployment, "mart", "report", "1d", user="ada")
    for name in ("mart", "report"):
        rig.airflow.dags[name].serialized = {"tasks": [{"task_id": "build"}]}
    rig.deployment.dags.update(defined_at=day(0))
    rig.sync()

    assert told() == {"mart → report": ["Each run reads the whole run: 1 day earlier. Declared by ada."]}


def test_a_correction_keeps_the_tasks_and_can_be_taken_back_and_each_is_audited(pipeline):
    rig = pipeline()
    found = told()

    links.declare(rig.deployment, " staging", "mart ", "0..2d", user="ada")
    rig.sync()
    assert told()["staging → mart"] == [
        "wait_staging reads publish: from 2 days earlier to the same date. Declared by ada."
    ]
    links.switch_off(rig.deployment, "staging", "mart", user="ada")
    assert rig.plan().reach.stale == []
    links.reset(rig.deployment, "staging", "mart", user="ada")

    assert told() == found
    assert list(Action.objects.values_list("kind", "created_by")) == [("link", "ada")] * 3


@pytest.mark.parametrize(
    ("pair", "options", "error"),
    [
        (("staging", "staging"), {}, "joins two DAGs"),
        (("stagin", "mart"), {}, "Did you mean staging"),
        (("", "mart"), {}, "Name both"),
        (("staging", "mart"), {"upstream_tasks": "publsh"}, "Did you mean publish"),
    ],
)
def test_a_wrong_declaration_names_its_fault(pipeline, pair, options, error):
    with pytest.raises(PlainError, match=error):
        links.declare(pipeline().deployment, *pair, "0", user="ada", **options)


def test_a_user_who_may_not_read_logs_is_told_so(pipeline):
    def build(airflow):
        shop(airflow)
        airflow.refused["/logs/"] = 403

    pipeline(build)

    assert all("cannot be read" in each[0] for each in told().values()) and len(told()) == 2


def test_the_stand_in_shows_of_a_sensor_what_airflow_does(pipeline):
    with client_of(pipeline().deployment) as client:
        check_what_a_sensor_shows(
            client, "mart", "wait_staging", "staging", {day(n): [day(n - 1)] for n in range(2, 7)}
        )
