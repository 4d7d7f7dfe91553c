from django.core.wsgi import get_wsgi_application

from dashboard.runtime import serving

# With any other status, gunicorn would start the worker again for ever.
APP_FAILED_TO_LOAD = 4

serving.start(exit_status=APP_FAILED_TO_LOAD)
application = get_wsgi_application()
