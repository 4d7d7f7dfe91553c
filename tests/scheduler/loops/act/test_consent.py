"""Consent is to a question's code, however the question is worded."""

from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.db import connection

from backfills import actions
from backfills.models import Action
from scheduler.loops.act import loop
from scheduler.loops.act.job import Job, NeedsAnswer

migration = import_module("backfills.migrations.0007_question_codes")


@pytest.fixture
def action(fake):
    backfill = fake.launch()
    return backfill.actions.create(deployment=backfill.deployment, dag=backfill.dag, kind="retry")


def require(action, question, **options):
    action.refresh_from_db()
    job = Job(action, lease=None, client=None)
    job.require_consent(question, **options)
    return job


def ask_and_agree(action, monkeypatch, question, **options):
    monkeypatch.setitem(loop.HANDLERS, "retry", lambda job: job.require_consent(question, **options))
    loop.step(action.pk)
    assert Action.objects.get(pk=action.pk).message == question
    actions.answer(action.pk, user="ada", go_on=True)


def test_consent_outlives_a_rewording_and_counts_once(action, monkeypatch):
    ask_and_agree(action, monkeypatch, "Clear it again?", code="clear_again:a")

    job = require(action, "Shall it be cleared once more?", code="clear_again:a")

    with pytest.raises(NeedsAnswer):
        job.require_consent("Clear it again?", code="clear_again:a")


def test_consent_does_not_pass_to_another_question_in_the_same_words(action, monkeypatch):
    ask_and_agree(action, monkeypatch, "Clear it again?", code="clear_again:a")

    with pytest.raises(NeedsAnswer):
        require(action, "Clear it again?", code="clear_again:b")


def test_a_question_without_a_code_can_still_be_answered(action, monkeypatch):
    ask_and_agree(action, monkeypatch, "Go on?")

    assert require(action, "Go on?").typed_memory.consent is None


@pytest.mark.parametrize("is_answered", [False, True])
@pytest.mark.parametrize(
    ("sentence", "code"),
    [
        (
            "The answer to the request was lost, and no such backfill has appeared in Airflow. Send it again?",
            "create_again",
        ),
        ("The answer to clearing task load was lost, and it has not moved. Clear it again?", "clear_again:task load"),
        (
            "The DAG's next run has not moved past the range. Is the DAG processor running? Keep waiting?",
            "keep_waiting_for_parse",
        ),
    ],
)
def test_a_question_that_an_earlier_release_stored_is_not_asked_twice(action, sentence, code, is_answered):
    stored = {"memory": {"consent": sentence}} if is_answered else {"state": "asking", "message": sentence}
    Action.objects.filter(pk=action.pk).update(**stored)

    migration.give_questions_codes(apps, SimpleNamespace(connection=connection))
    actions.answer(action.pk, user="ada", go_on=True)

    assert require(action, "In other words?", code=code).typed_memory.consent is None
