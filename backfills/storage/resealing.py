"""Encrypts what is stored again, under the current secret key."""

from django.apps import apps

from backfills.errors import PlainError
from backfills.storage import sealing


def reseal_all() -> tuple[int, list[str]]:
    """Encrypt every stored secret with the current key.

    How many secrets were sealed again, and the owners of those that no key opens, which stay as they are.
    """
    count, unreadable = 0, []
    for model in apps.get_app_config("backfills").get_models():
        for name in (field.name for field in model._meta.fields if field.name.startswith("sealed_")):
            for row in model._default_manager.exclude(**{name: ""}):
                old = getattr(row, name)
                try:
                    new = sealing.seal(sealing.unseal(old))
                except PlainError:
                    unreadable.append(f"{model._meta.verbose_name} {row}")
                else:
                    # Not if someone has entered it anew meanwhile.
                    count += model._default_manager.filter(pk=row.pk, **{name: old}).update(**{name: new})
    return count, unreadable
