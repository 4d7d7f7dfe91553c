"""Airflow's database: its tables and columns, by release. It is only ever read."""
