"""One settings module for every way of running. docs/settings.md lists the variables."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import dj_database_url

from backfills.errors import PlainError
from dashboard import environment

BACKFILLWATCH_HOME = environment.prepare_home()
BACKFILLWATCH_URL = environment.public_url()
BACKFILLWATCH_HISTORY_DAYS = environment.history_days()
BACKFILLWATCH_STATEMENT_TIMEOUT = environment.statement_timeout()

DEBUG = False
SECRET_KEY = environment.secret_key()
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]"]
ALLOWED_HOSTS += os.environ.get("BACKFILLWATCH_ALLOWED_HOSTS", "").replace(",", " ").split()
if BACKFILLWATCH_URL:
    ALLOWED_HOSTS.append(urlsplit(BACKFILLWATCH_URL).hostname or "")
    CSRF_TRUSTED_ORIGINS = [BACKFILLWATCH_URL]
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = BACKFILLWATCH_URL.startswith("https://")
# Cookies ignore ports, and Airflow or another Django site may share the host.
SESSION_COOKIE_NAME = "backfillwatch_session"
CSRF_COOKIE_NAME = "backfillwatch_csrf"

INSTALLED_APPS = [
    "backfills",
    "dashboard",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.middleware.gzip.GZipMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
    "dashboard.middleware.LoginRequired",
    "dashboard.middleware.chosen_time_zone",
    "dashboard.middleware.refuse_nul",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
ROOT_URLCONF = "dashboard.urls"
LOGIN_URL = "login"
LOGIN_REDIRECT_URL = "overview"
LOGOUT_REDIRECT_URL = "login"
AUTH_PASSWORD_VALIDATORS = [{"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"}]

# A wheel carries these folders inside the package; a checkout has them beside it.
_package = Path(__file__).parent
_assets = _package if (_package / "templates").is_dir() else _package.parent
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [_assets / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "builtins": ["dashboard.templatetags.dashboard", "django.templatetags.static"],
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    }
]
STATIC_URL = "/static/"
STATICFILES_DIRS = [_assets / "static"]
WHITENOISE_USE_FINDERS = True

TIME_ZONE = "UTC"
USE_I18N = False
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

DATABASES: dict[str, Any]
if _database_url := os.environ.get("DATABASE_URL"):
    if not _database_url.startswith(("postgres://", "postgresql://")):
        raise PlainError("DATABASE_URL must start with postgresql://. Unset it to use SQLite.")
    try:
        DATABASES = {"default": dj_database_url.parse(_database_url, conn_max_age=60, conn_health_checks=True)}
    except ValueError:
        raise PlainError("DATABASE_URL should look like postgresql://user:password@host:5432/name.") from None
else:
    DATABASES = {
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": BACKFILLWATCH_HOME / "backfillwatch.sqlite3",
            "CONN_MAX_AGE": None,
            # A deferred transaction that reads and then writes fails at once when another process wrote.
            "OPTIONS": {
                "transaction_mode": "IMMEDIATE",
                "timeout": 20,
                "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
            },
        }
    }

if _redis_url := os.environ.get("REDIS_URL"):
    if not _redis_url.startswith(("redis://", "rediss://")):
        raise PlainError("REDIS_URL must start with redis:// or rediss://.")
    CELERY_BROKER_URL = _redis_url
else:
    CELERY_BROKER_URL = "filesystem://localhost"
    CELERY_BROKER_TRANSPORT = "scheduler.broker:Transport"
    CELERY_BROKER_TRANSPORT_OPTIONS = {
        "data_folder_in": str(BACKFILLWATCH_HOME / "broker"),
        "data_folder_out": str(BACKFILLWATCH_HOME / "broker"),
        "control_folder": str(BACKFILLWATCH_HOME / "broker-control"),
        "polling_interval": 0.1,
    }
CELERY_TASK_IGNORE_RESULT = True
CELERY_WORKER_ENABLE_REMOTE_CONTROL = False
CELERY_WORKER_HIJACK_ROOT_LOGGER = False
CELERY_BROKER_CONNECTION_MAX_RETRIES = None
# The one entry is a tick, so there is no schedule worth a file.
CELERY_BEAT_SCHEDULER = "celery.beat:Scheduler"

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"django.request": {"level": "ERROR"}},
}
