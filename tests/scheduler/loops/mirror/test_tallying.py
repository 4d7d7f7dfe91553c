"""Between passes over all its ordinals, a large backfill is only tallied. It must come to the same."""

from datetime import timedelta

import pytest
from django.utils import timezone
from hypothesis import given
from hypothesis import strategies as st

from backfills.models import Backfill, BackfillRun, Outline
from backfills.progress import outlines, summary, tally

pytestmark = pytest.mark.both_databases


@pytest.fixture
def watched(watch, monkeypatch):
    """Of its 1,096 runs, 150 are over."""
    monkeypatch.setattr(summary, "LARGE", 1000)
    monkeypatch.setattr(outlines, "STORED_ABOVE", 1000)
    watched = watch("af321_7_natural_large")
    Backfill.objects.update(sum_not_before=timezone.now() + timedelta(hours=1))
    return watched


def figures():
    names = ("status", "counts", "moved_at", "queued_id_sum")
    return Backfill.objects.values_list(*names).get(), Outline.objects.values_list("letters", "last_started").get()


def run(watched, ordinal, state):
    now = timezone.now()
    watched.airflow.update_run(1, ordinal, state=state, start_date=now, end_date=None if state == "running" else now)


def test_a_tally_reads_few_ordinals_and_agrees_with_the_pass_that_follows(watched, monkeypatch):
    read, rows_of = [], tally.rows_of
    monkeypatch.setattr(tally, "rows_of", lambda *given: read.extend(rows := list(rows_of(*given))) or rows)
    for ordinal, state in ((151, "failed"), (152, "success"), (153, "running")):
        run(watched, ordinal, state)

    watched.step()

    tallied = figures()
    assert watched.backfill(1).review_due and watched.backfill(1).forecast and 0 < len(read) < 500
    assert watched.backfill(1).counts == {"success": 151, "failed": 1, "running": 1, "queued": 943}
    Backfill.objects.update(sum_not_before=timezone.now())
    watched.step()
    assert not watched.backfill(1).review_due and figures() == tallied
    assert "943 runs queued" in watched.backfill(1).findings.get().summary


def test_a_jump_is_found_at_once(watched):
    run(watched, 900, "running")
    watched.step()
    assert watched.backfill(1).findings.get(kind="out_of_order").facts["ordinals"] == [900]


def test_another_status_takes_a_whole_pass(watched):
    watched.airflow.update("dag", {"dag_id": watched.backfill(1).dag.name}, is_paused=True)
    watched.step()
    assert (watched.backfill(1).status, watched.backfill(1).review_due) == ("paused", False)


def test_letters_from_spreads_are_those_of_every_ordinal(fake):
    backfill = fake.launch(mode="ordered")

    @given(st.lists(st.sampled_from([None, "success", "success", "queued", "failed"]), max_size=12))
    def check(outcomes):
        backfill.runs.all().delete()
        present = {ordinal: each for ordinal, each in enumerate(outcomes, start=1) if each}
        BackfillRun.objects.bulk_create(
            BackfillRun(backfill=backfill, ordinal=n, outcome=each) for n, each in present.items()
        )
        backfill.counts = {"success": len(present)}

        expected = [outlines.LETTERS.get(present.get(n), " ") for n in range(1, len(present) + 1)]
        assert outlines._letters(backfill, outlines.spreads_of(backfill)) == "".join(expected)

    check()
