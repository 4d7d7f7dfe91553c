"""One log format for the web server, the worker and beat: text, or a JSON object to a line."""

import json
import logging
import os
import re
from datetime import UTC, datetime
from typing import Any

from dashboard.config import environment

_SECRET_NAMES = (
    "BACKFILLWATCH_SECRET_KEY",
    "BACKFILLWATCH_ADMIN_PASSWORD",
    "BACKFILLWATCH_HEARTBEAT_URL",
    "BACKFILLWATCH_OIDC_CLIENT_SECRET",
)
# The password in an address, and the tokens in links that we mail.
_SECRETS = re.compile(r"(://[^\s:/@]*:)\S+(?=@)|(/(?:unsubscribe|reset/[\w-]+)/)[^\s/]+")
# At info, these would log each tick, or each address called: a webhook's is its secret.
_CHATTY = ("celery.app.trace", "celery.beat", "celery.worker.strategy", "gunicorn.access", "httpx", "axes")


def _without_secrets(text: str) -> str:
    for secret in [*(os.environ.get(name, "").strip() for name in _SECRET_NAMES), *environment.old_secret_keys()]:
        if len(secret) >= 8:  # A shorter one would hide ordinary words.
            text = text.replace(secret, "***")
    return _SECRETS.sub(lambda match: f"{match[1] or match[2]}***", text)


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        return _without_secrets(super().format(record))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": _without_secrets(record.getMessage()),
        }
        if record.exc_info:
            entry["exception"] = _without_secrets(self.formatException(record.exc_info))
        return json.dumps(entry)


def is_json() -> bool:
    return environment.one_of("BACKFILLWATCH_LOG_FORMAT", "text", "json") == "json"


def configuration() -> dict[str, Any]:
    level = environment.one_of("BACKFILLWATCH_LOG_LEVEL", "warning", "info").upper()
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"ours": {"()": JsonFormatter if is_json() else TextFormatter}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "ours"}},
        "root": {"handlers": ["stderr"], "level": level},
        "loggers": {
            "django.request": {"level": "ERROR"},
            "gunicorn.error": {"level": level, "handlers": [], "propagate": True},
            **{name: {"level": "WARNING"} for name in _CHATTY},
        },
    }
