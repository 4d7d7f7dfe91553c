"""gunicorn's settings: `gunicorn --config python:dashboard.web dashboard.wsgi`."""

from dashboard.config import logs
from dashboard.runtime.serving import plain_errors

with plain_errors(exit_status=2):
    logconfig_dict = logs.configuration()

threads = 8
# Well above the time between a tab's polls, so that a connection is not closed just as it is used again.
keepalive = 15
# Its default place is in the user's home, which every gunicorn of that user shares.
control_socket_disable = True
