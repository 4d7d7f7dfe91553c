"""Only here are Airflow's tables, routes and versions known."""
