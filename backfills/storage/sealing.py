"""Encryption of credentials at rest, with a key derived from the secret key."""

import base64
import json

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from django.conf import settings
from django.utils.crypto import salted_hmac

from backfills.errors import PlainError


def seal(values: dict[str, str]) -> str:
    return _cipher().encrypt(json.dumps(values).encode()).decode()


def unseal(sealed: str) -> dict[str, str]:
    try:
        values: dict[str, str] = json.loads(_cipher().decrypt(sealed))
    except InvalidToken:
        raise PlainError(
            "The stored credentials cannot be decrypted, because the secret key has changed. "
            "Add the earlier key to BACKFILLWATCH_OLD_SECRET_KEYS, or enter the connection again."
        ) from None
    return values


def _cipher() -> MultiFernet:
    secrets = [settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS]
    keys = (salted_hmac("backfillwatch.sealing", "", secret, algorithm="sha256") for secret in secrets)
    return MultiFernet([Fernet(base64.urlsafe_b64encode(key.digest())) for key in keys])
