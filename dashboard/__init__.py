"""What people touch: settings, pages, the admin site, the command line and the demo."""
