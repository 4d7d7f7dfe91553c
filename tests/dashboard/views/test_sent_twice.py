"""Forms that are sent twice, or after the sign-in has expired."""

from django.utils import timezone

from backfills.models import Action
from dashboard.models import ApiToken


def test_a_reload_makes_no_second_token(admin_client):
    first, second = (admin_client.post("/account/tokens/new/", {"name": "CI"}).text for _ in range(2))

    assert ApiToken.objects.count() == 1
    assert 'id="secret"' in first and "You have a token of that name already" in second


def test_a_yes_answers_only_the_question_that_was_seen(fake, admin_client):
    action = fake.request_launch()
    asking = {"state": "asking", "message": "Send it again?", "due_at": None}
    Action.objects.update(steps=[{"at": timezone.now().isoformat(), "text": "Asked."}], **asking)
    seen = {"go_on": "", "after_step": Action.objects.get().steps[-1]["at"]}
    assert seen["after_step"] in admin_client.get(f"/activity/{action.pk}/").text

    admin_client.post(f"/activity/{action.pk}/answer/", seen)
    assert Action.objects.get().state == "working"
    Action.objects.update(**asking)
    admin_client.post(f"/activity/{action.pk}/answer/", seen)

    assert Action.objects.get().state == "asking"


def test_signing_in_again_leads_to_the_page_that_had_the_form(client, db):
    response = client.post("/plans/1/launch/", headers={"Referer": "http://testserver/plans/1/"})
    assert response["Location"] == "/login/?next=http%3A//testserver/plans/1/"
