"""The product's settings, in a folder of their own and deaf to the developer's environment."""

import atexit
import os
import shutil
import tempfile

for name in list(os.environ):
    if name.startswith("BACKFILLWATCH_") or name in ("DATABASE_URL", "REDIS_URL", "EMAIL_URL"):
        del os.environ[name]
os.environ["BACKFILLWATCH_HOME"] = tempfile.mkdtemp(prefix="backfillwatch-tests-")
atexit.register(shutil.rmtree, os.environ["BACKFILLWATCH_HOME"], ignore_errors=True)

from dashboard.settings import *  # noqa: E402, F403
from dashboard.settings import BACKFILLWATCH_HOME, DATABASES  # noqa: E402

BACKFILLWATCH_API_BUDGET = 1000
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
if os.environ.get("TEST_ON_POSTGRESQL"):
    # conftest.py starts the server and fills in the port.
    DATABASES["default"] = {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": "127.0.0.1",
        "USER": "postgres",
        "NAME": "postgres",
    }
else:
    DATABASES["default"]["TEST"] = {"NAME": BACKFILLWATCH_HOME / "test.sqlite3"}
