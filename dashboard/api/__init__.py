"""The JSON API. `dashboard.auth.access` checks tokens and roles before a call gets here."""
