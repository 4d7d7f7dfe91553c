import time


def wait_for(what, probe, seconds=60):
    """The first true answer of `probe`. A costly one is asked less often, to leave the cores to what it waits for."""
    asked_at = time.monotonic()
    deadline = asked_at + seconds
    while not (answer := probe()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}."
        time.sleep(min(max(time.monotonic() - asked_at, 0.1), 1))
        asked_at = time.monotonic()
    return answer
