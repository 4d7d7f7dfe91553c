from celery import Celery
from django.utils import timezone

from backfills.models import Backfill
from scheduler import tasks
from scheduler.beat import SCHEDULE, Beat
from scheduler.loops import mirror, release


def test_a_worker_drops_a_wake_up_for_work_that_it_is_still_at(monkeypatch):
    steps = []

    def step(pk):
        steps.append(pk)
        if len(steps) == 1:
            tasks.mirror_deployment(1)
            tasks.mirror_deployment(2)

    monkeypatch.setattr(mirror, "step", step)
    tasks.mirror_deployment(1)
    assert steps == [1, 2]
    tasks.mirror_deployment(1)
    assert steps == [1, 2, 1]


def test_beat_fills_the_queue_only_so_far_while_no_worker_runs(monkeypatch):
    monkeypatch.setattr("scheduler.beat.LONGEST_QUEUE", 3)
    with Celery(broker="memory://", set_as_current=False, fixups=[]) as scratch:
        scratch.conf.beat_schedule = SCHEDULE
        beat = Beat(scratch)

        def queued_after(ticks):
            for _ in range(ticks):
                beat.apply_entry(beat.schedule["tick"], beat.producer)
            return beat.producer.channel.queue_purge("celery")

        assert [queued_after(10), queued_after(2)] == [3, 2]


def test_a_worker_that_is_told_to_stop_leaves_its_ordered_backfill(fake, monkeypatch):
    backfill, pauses = fake.launch(mode="ordered", max_active_runs="1"), []

    def pause(seconds):
        pauses.append(seconds)
        assert len(pauses) == 1
        monkeypatch.setattr("celery.worker.state.should_stop", 0)  # Its exit status, as SIGTERM sets it.

    monkeypatch.setattr(release.loop.time, "sleep", pause)
    Backfill.objects.update(due_at=timezone.now())
    release.step(backfill.pk, stay=True)

    assert len(pauses) == 1
