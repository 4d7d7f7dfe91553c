"""The demo: a real Airflow on loopback, its DAGs, and the faults that it stages."""
