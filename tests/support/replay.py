from backfills.progress.forecast import forecast


def error_of_estimate(runs, *, cap, done):
    """Replays (start, end) pairs up to the moment when that share had ended.

    Returns the estimate's error as a share of the true time left, and whether its range held the true end.
    """
    ends = sorted(end for _, end in runs)
    now = ends[int(len(runs) * done) - 1]
    finished = [(start, end) for start, end in runs if end <= now]
    running = [start for start, end in runs if start <= now < end]
    estimate = forecast(finished, running, len(runs) - len(finished) - len(running), cap, [], now)
    return (estimate.likely - ends[-1]) / (ends[-1] - now), estimate.earliest <= ends[-1] <= estimate.latest
