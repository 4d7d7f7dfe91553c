"""The JSON API. `dashboard.access` checks tokens and roles before a call gets here."""
