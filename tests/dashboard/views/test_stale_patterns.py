"""A pattern that matches only DAGs that are gone is stored, with a warning."""

import pytest

from backfills.models import Deployment, Silence


@pytest.mark.parametrize(("pattern", "is_warned"), [("old", True), ("ol*", True), ("o*", False), ("orders", False)])
def test_a_silence_of_stale_dags_says_so(admin_client, pattern, is_warned):
    dags = Deployment.objects.create(name="production").dags
    dags.create(name="old", is_stale=True)
    dags.create(name="orders", is_stale=False)
    typed = {"reason": "Known", "hours": 1, "dag_pattern": pattern}

    answer = admin_client.post("/alerts/silences/new/", typed, follow=True)

    assert any("matches only old," in str(message) for message in answer.context["messages"]) == is_warned
    assert ("matches only old," in admin_client.get("/alerts/").text) == is_warned
    assert Silence.objects.get().dag_pattern == pattern
