import gc

from django.apps import AppConfig


class BackfillsConfig(AppConfig):
    name = "backfills"
    verbose_name = "Backfills"

    def ready(self) -> None:
        # A large backfill is a million small objects. At the default of 700, Python keeps searching them for cycles.
        gc.set_threshold(50_000)
