"""Airflow's REST API: its routes and answers, and what must be inferred from them."""
