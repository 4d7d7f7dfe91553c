from contextlib import contextmanager

from sqlalchemy import Engine, event


@contextmanager
def statements():
    """Gives the list of statements that are sent to any Airflow's database in the block."""
    sent = []

    def note(connection, cursor, statement, *rest):
        sent.append(statement)

    event.listen(Engine, "before_cursor_execute", note)
    try:
        yield sent
    finally:
        event.remove(Engine, "before_cursor_execute", note)
