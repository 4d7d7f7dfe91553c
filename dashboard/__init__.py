"""What people touch: settings, pages, the admin site, the command line and the demo."""

from backfills import old_names as old_names
