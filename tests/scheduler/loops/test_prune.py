from datetime import timedelta

import pytest
from axes.models import AccessLog
from django.apps import apps
from django.contrib.sessions.models import Session
from django.db import connection
from django.db.models import Q
from django.utils import timezone

from backfills.errors import PlainError
from backfills.models import (
    Action,
    Alert,
    Backfill,
    BackfillRun,
    Dag,
    DagRun,
    Deployment,
    Finding,
    LogEvent,
    Mail,
    Plan,
    Pruning,
    TaskTry,
)
from dashboard.cli import main
from scheduler import leases, tasks
from scheduler.loops import mirror, notify, prune
from tests.support.alerting import acknowledge, find, running_backfill

pytestmark = [pytest.mark.django_db, pytest.mark.both_databases]


def ago(days):
    return timezone.now() - timedelta(days=days)


def prune_in(days):
    return prune.prune_now(ago(-days))


def ids(model):
    return set(model.objects.values_list("pk", flat=True))


def add_run(dag, run_id, days=500, **fields):
    fields = {"state": "success", "run_after": ago(days), "end_date": ago(days), **fields}
    return dag.runs.create(run_id=run_id, airflow_id=1, run_type="scheduled", **fields)


def test_the_mirror_brings_back_no_pruned_run_and_judges_what_is_kept_as_before(watch, settings):
    watched = watch("af332_2_open")
    mismatch = Finding.objects.filter(kind="state_mismatch").first().facts["run_id"]
    logged = watched.airflow.rows("log", id=LogEvent.objects.filter(kind="mismatch", run_id=mismatch)[0].airflow_id)[0]
    outside = DagRun.objects.filter(airflow_backfill_id=None, places=None, state="success").first()
    copied = {name: value for name, value in logged._asdict().items() if name != "id"}
    watched.airflow.insert("log", **copied | {"dag_id": outside.dag.name, "run_id": outside.run_id})
    watched.sync()
    for finding in Finding.objects.all():
        acknowledge(finding)
    in_backfills = Finding.objects.exclude(backfill=None).order_by("pk").values()
    sums = Backfill.objects.order_by("pk").values_list("status", "counts")
    before = (list(in_backfills), list(sums), ids(BackfillRun))
    settings.BACKFILLWATCH_HISTORY_DAYS = 0

    assert prune_in(1000).keys() >= {"DagRun", "Finding", "LogEvent"}
    kept = [ids(model) for model in (DagRun, Finding, Alert)]
    watched.sync(full=True)

    assert [ids(model) for model in (DagRun, Finding, Alert)] == kept
    assert (list(in_backfills.all()), list(sums.all()), ids(BackfillRun)) == before


def test_an_ordered_backfill_goes_whole_once_its_actions_may(fake):
    backfill = fake.run_to(fake.launch(mode="ordered"), "success")
    fake.turn()
    Alert.objects.update(closed_at=timezone.now())

    prune_in(729)
    assert backfill.runs.exclude(dag_run=None).count() == 5 and Action.objects.get().plan

    assert prune_in(731).items() >= {"Backfill": 1, "BackfillRun": 5, "DagRun": 5, "Action": 1, "Plan": 1}.items()


def gone(**fields):
    backfill = running_backfill()
    Backfill.objects.filter(pk=backfill.pk).update(**{"removed_at": ago(500), "status": "removed", **fields})
    backfill.runs.create(ordinal=1, outcome="success", dag_run=add_run(backfill.dag, f"run {backfill.pk}"))
    return backfill


def act_on(backfill, **fields):
    return Action.objects.create(deployment=backfill.deployment, dag=backfill.dag, kind="launch", **fields)


def test_only_backfills_with_nothing_left_to_do_or_tell_go():
    over = {"removed_at": None, "is_ordered": True, "completed_at": ago(500), "ended_at": ago(500), "due_at": None}
    kept = [
        gone(removed_at=ago(399)),
        gone(**over | {"is_ordered": False, "status": "success"}),
        gone(**over | {"completed_at": None, "status": "paused"}),
        gone(**over | {"status": "stopped"}),
        gone(**over | {"status": "success", "ended_at": ago(1)}),
        *(gone() for _ in range(5)),
    ]
    find(kept[-1], kind="out_of_order")
    acknowledge(find(kept[-2], kind="out_of_order"))
    kept[-3].actions.create(deployment=kept[-3].deployment, dag=kept[-3].dag, created_at=ago(900))
    kept[-4].actions.create(deployment=kept[-4].deployment, dag=kept[-4].dag, finished_at=ago(729))
    kept[-5].alerts.create(deployment=kept[-5].deployment, kind="backfill_ended")
    settled = gone()
    Finding.objects.filter(pk=find(settled).pk).update(resolved_at=ago(500))
    gone(**over | {"status": "failed"})

    prune_in(0)

    assert ids(Backfill) == {each.pk for each in kept}
    assert BackfillRun.objects.exclude(dag_run=None).count() == DagRun.objects.count() == len(kept)
    assert not Backfill.objects.filter(is_ordered=True).exclude(removed_at=None).exists()


def test_runs_events_and_findings_outside_backfills(settings):
    settings.BACKFILLWATCH_RETENTION_DAYS = 1
    backfill = running_backfill()
    deployment, dag = backfill.deployment, backfill.deployment.dags.create(name="hourly")
    Backfill.objects.update(created_at=ago(600))
    add_run(dag, "old").tries.create(task_id="load", try_number=1, is_current=True)
    add_run(dag, "purged", state="queued", removed_at=ago(500))
    add_run(dag, "kept: recent", 400)
    add_run(dag, "kept: unfinished", state="running")
    add_run(dag, "kept: cleared lately", queued_at=ago(1))
    add_run(dag, "kept: in a backfill not read yet", airflow_backfill_id=9)
    for name, resolved_at in {"settled": ago(500), "kept: unresolved": None, "kept: in reach": ago(300)}.items():
        add_run(dag, name)
        facts = {"key": name, "facts": {"run_id": name}, "opened_at": ago(500), "resolved_at": resolved_at}
        deployment.findings.create(dag=dag, kind="state_mismatch", **facts)
    for run_id in dag.runs.values_list("run_id", flat=True):
        deployment.events.create(airflow_id=1, at=ago(500), dag_id="hourly", run_id=run_id, user=run_id)
    for user, fields in {
        "before any backfill": {"at": ago(700), "dag_id": "orders"},
        "another DAG": {"dag_id": "other"},
        "kept: a pause": {"dag_id": "orders"},
        "kept: a cancel": {"airflow_backfill_id": backfill.airflow_id},
        "kept: not judged yet": {"dag_id": "other", "run_id": "a", "review_due": True},
    }.items():
        deployment.events.create(airflow_id=2, user=user, **{"at": ago(500), **fields})
    names = (DagRun.objects.values_list("run_id"), LogEvent.objects.values_list("user"))
    names += (Finding.objects.values_list("key"),)
    expected = [{row for row in rows if row[0].startswith("kept")} for rows in names]

    prune_in(0)

    assert [set(rows.all()) for rows in names] == expected and not TaskTry.objects.exists()


def test_mail_plans_actions_and_sign_ins(capsys):
    backfill = running_backfill()
    for state in ("pending", "failed", "sent", "kept"):
        Mail.objects.create(content={}, state=state, created_at=ago(401))
    Mail.objects.create(content={}, state="sent", created_at=ago(399))
    launched, _, fresh = (
        backfill.deployment.plans.create(typed={}, created_at=ago(days), due_at=None) for days in (500, 31, 29)
    )
    act_on(backfill, finished_at=ago(731))
    kept = [act_on(backfill, finished_at=ago(500), plan=launched), act_on(backfill, created_at=ago(900))]
    kept.append(backfill.actions.create(deployment=backfill.deployment, dag=backfill.dag, finished_at=ago(900)))
    for days in (731, -1):
        Session.objects.create(session_key=str(days), expire_date=ago(days))
        AccessLog.objects.filter(pk=AccessLog.objects.create().pk).update(attempt_time=ago(days))

    assert main(["prune"]) == 0

    assert "2 Mail\n" in capsys.readouterr().out
    assert sorted(Mail.objects.values_list("state", flat=True)) == ["failed", "pending", "sent"]
    assert ids(Plan) == {launched.pk, fresh.pk} and ids(Action) == {each.pk for each in kept}
    assert ids(Session) == {"-1"} and AccessLog.objects.count() == 1


def test_the_loop_prunes_once_a_day_under_a_lease():
    Mail.objects.create(content={}, state="sent", created_at=ago(401))
    (pk,) = prune.due_ids()
    with leases.claim(Pruning.objects.all(), pk):
        tasks.TASKS[prune](pk)
        with pytest.raises(PlainError, match="Another process"):
            prune_in(0)
    assert Mail.objects.exists()

    tasks.TASKS[prune](pk)

    assert not Mail.objects.exists() and prune.due_ids() == []
    assert Pruning.objects.get().due_at > ago(-0.9)


def test_no_statement_deletes_more_than_a_batch(monkeypatch):
    monkeypatch.setattr(prune, "BATCH", 10)
    backfill = gone()
    for number in range(2, 36):
        backfill.runs.create(ordinal=number, outcome="success", dag_run=add_run(backfill.dag, str(number)))
    deleted = []

    def note(execute, sql, params, many, context):
        result = execute(sql, params, many, context)
        deleted.append(context["cursor"].rowcount if sql.startswith("DELETE") else 0)
        return result

    with connection.execute_wrapper(note):
        prune_in(0)

    assert (sum(deleted), max(deleted)) == (71, 10)


def test_a_large_deployment_is_disconnected_at_once_and_emptied_by_the_loop(watch, admin_client, monkeypatch):
    monkeypatch.setattr(prune, "FEW_ROWS", 10)
    find(running_backfill(deployment="staging"))
    add_run(Dag.objects.get(), "theirs", days=1)
    models = [each for each in apps.get_app_config("backfills").get_models() if each is not Pruning]
    theirs = {model: ids(model) for model in models}
    watched = watch("af332_2_open")
    runs = ids(DagRun)
    pk = watched.deployment.pk

    with leases.claim(Deployment.objects.all(), pk) as lease:
        for _ in range(2):
            shown = admin_client.post(f"/deployments/{pk}/remove/", follow=True).text
        with pytest.raises(leases.LeaseLost):
            lease.update()

    assert "history is being deleted" in shown and ids(DagRun) == runs
    assert not Deployment.objects.filter(Q(name="production") | ~Q(sealed_credentials=""), pk=pk).exists()
    assert pk not in mirror.due_ids() and len(notify.due_ids()) == 1

    for due in prune.due_ids():
        prune.step(due)

    assert {model: ids(model) for model in models} == theirs
