"""Timing and tables for the scripts."""

import time


def time_call(call, seconds=1.5, min_run_count=4, pause=True):
    """Return the shortest time of at least `min_run_count` runs, repeated for `seconds`, and the last result."""
    time.sleep(0.25 * pause)  # another library's idle threads may still spin
    times = []
    while len(times) < min_run_count or (sum(times[1:]) < seconds and len(times) < 2000 and min_run_count > 1):
        result = None  # so that each run allocates afresh
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


def format_seconds(seconds):
    unit, name = (1, "s") if seconds >= 0.9995 else (1e-3, "ms") if seconds >= 0.9995e-3 else (1e-6, "µs")
    return f"{seconds / unit:.3g} {name}"


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
