"""Views read our database only, and never wait on Airflow (but for testing a connection)."""
