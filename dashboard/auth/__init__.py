"""Who may do what, and who is locked out. The roles themselves are in `dashboard.roles`."""
