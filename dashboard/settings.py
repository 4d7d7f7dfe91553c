"""One settings module for every way of running. docs/settings.md lists the variables."""

from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from dashboard.config import environment, logs, sso
from dashboard.config.mail_settings import *  # noqa: F403

BACKFILLWATCH_HOME = environment.prepare_home()
BACKFILLWATCH_URL = environment.public_url()
BACKFILLWATCH_HISTORY_DAYS = environment.history_days()
BACKFILLWATCH_RETENTION_DAYS = environment.retention_days()
BACKFILLWATCH_AUDIT_DAYS = environment.audit_days()
BACKFILLWATCH_STATEMENT_TIMEOUT = environment.statement_timeout()
BACKFILLWATCH_API_BUDGET = environment.api_budget()
BACKFILLWATCH_TASK_RUNS = environment.task_runs()
BACKFILLWATCH_PROXIES = environment.proxies()
BACKFILLWATCH_OIDC = sso.provider()
BACKFILLWATCH_LOCAL_SIGN_IN = sso.allows_local_sign_in()
_hsts_seconds = environment.hsts_seconds()
environment.check_token_commands()

DEBUG = False
SECRET_KEY = environment.secret_key()
SECRET_KEY_FALLBACKS = environment.old_secret_keys()
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]", *environment.allowed_hosts()]
if BACKFILLWATCH_URL:
    ALLOWED_HOSTS.append(urlsplit(BACKFILLWATCH_URL).hostname or "")
    CSRF_TRUSTED_ORIGINS = [BACKFILLWATCH_URL]
if BACKFILLWATCH_URL.startswith("https://"):
    SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = SECURE_HSTS_INCLUDE_SUBDOMAINS = True
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_SSL_HOST = urlsplit(BACKFILLWATCH_URL).netloc
    # Probes and scrapers come from behind the proxy.
    SECURE_REDIRECT_EXEMPT = [r"^(healthz|readyz|metrics)$"]
    SECURE_HSTS_SECONDS = _hsts_seconds
    # Asking browsers to preload a domain is for its owner to decide, and hard to undo.
    SILENCED_SYSTEM_CHECKS = ["security.W021"]
CONTENT_SECURITY_POLICY = {
    "DIRECTIVES": {
        "default-src": ["'self'"],
        # The API docs draw their icons from data: addresses.
        "img-src": ["'self'", "data:"],
        "object-src": ["'none'"],
        "base-uri": ["'none'"],
        "form-action": ["'self'"],
        "frame-ancestors": ["'none'"],
    }
}
# Cookies ignore ports, and Airflow or another Django site may share the host.
SESSION_COOKIE_NAME = "backfillwatch_session"
CSRF_COOKIE_NAME = "backfillwatch_csrf"

INSTALLED_APPS = [
    "backfills",
    "dashboard",
    "dashboard.config.admin_config.RoleAdminConfig",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "axes",
    "csp",
    # Installed, it serves its docs from its own files and not from a CDN.
    "ninja",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.middleware.gzip.GZipMiddleware",
    "csp.middleware.CSPMiddleware",
    "dashboard.api.errors.json_errors",
    "dashboard.config.middleware.refuse_large_body",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
    "dashboard.auth.access.AccessMiddleware",
    "dashboard.config.middleware.chosen_time_zone",
    "dashboard.config.middleware.refuse_nul",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "axes.middleware.AxesMiddleware",
]
DATA_UPLOAD_MAX_MEMORY_SIZE = environment.LARGEST_INPUT
ROOT_URLCONF = "dashboard.config.urls"
LOGIN_URL = "login"
LOGIN_REDIRECT_URL = "overview"
LOGOUT_REDIRECT_URL = "login"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
PASSWORD_RESET_TIMEOUT = 3600
AUTHENTICATION_BACKENDS = ["axes.backends.AxesStandaloneBackend", "dashboard.roles.RoleBackend"]

# By name and address together, so that a stranger cannot lock a colleague out.
AXES_LOCKOUT_PARAMETERS = [["username", "ip_address"]]
AXES_FAILURE_LIMIT = 5
AXES_COOLOFF_TIME = timedelta(minutes=15)
AXES_RESET_ON_SUCCESS = True
AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT = False
AXES_CLIENT_IP_CALLABLE = "dashboard.auth.throttling.client_address"
AXES_USERNAME_CALLABLE = "dashboard.auth.throttling.username"
AXES_LOCKOUT_TEMPLATE = "account/locked.html"

# A wheel carries these folders inside the package; a checkout has them beside it.
_package = Path(__file__).parent
_assets = _package if (_package / "templates").is_dir() else _package.parent
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [_assets / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "builtins": [
                "dashboard.templatetags.access",
                "dashboard.templatetags.dashboard",
                "django.templatetags.static",
            ],
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    }
]
_IN_MEMORY = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}
CACHES = {
    "default": _IN_MEMORY,
    # Drawings of pages are large and soon out of date. Kept apart, they cannot push out the limits on password resets.
    "template_fragments": {**_IN_MEMORY, "LOCATION": "drawings", "OPTIONS": {"MAX_ENTRIES": 60}},
}
STATIC_URL = "/static/"
STATICFILES_DIRS = [_assets / "static"]
WHITENOISE_USE_FINDERS = True

TIME_ZONE = "UTC"
USE_I18N = False
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

DATABASES: dict[str, Any]
if _postgresql := environment.postgresql():
    DATABASES = {"default": _postgresql}
else:
    DATABASES = {
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": BACKFILLWATCH_HOME / environment.DATABASE_FILE,
            "CONN_MAX_AGE": None,
            # A deferred transaction that reads and then writes fails at once when another process wrote.
            "OPTIONS": {
                "transaction_mode": "IMMEDIATE",
                "timeout": 20,
                "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
            },
        }
    }
    # Celery would close it around every task, and SQLite reads the whole schema each time it is opened.
    CELERY_DB_REUSE_MAX = 1000

CELERY_BROKER_TRANSPORT_OPTIONS: dict[str, Any]
if _redis_url := environment.redis_url():
    CELERY_BROKER_URL = _redis_url
    # It may vanish without closing its connections.
    CELERY_BROKER_TRANSPORT_OPTIONS = {"socket_timeout": 10, "socket_connect_timeout": 5, "health_check_interval": 10}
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
CELERY_BROKER_CONNECTION_MAX_RETRIES = None

LOGGING = logs.configuration()
