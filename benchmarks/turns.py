"""Runs jobs in a process each. All compile at once, and then each has the machine to itself while it is timed."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def in_turns(prepare, jobs):
    """`prepare(*job)` compiles, and returns the function that measures. The result has each job's measurement."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        everyone, turn = manager.Barrier(len(jobs)), manager.Lock()
        runs = {job: pool.submit(_run, prepare, job, everyone, turn) for job in jobs}
        return {job: run.result() for job, run in runs.items()}


def _run(prepare, job, everyone, turn):
    try:
        try:
            measure = prepare(*job)
        finally:
            everyone.wait()
        with turn:
            return measure()
    finally:
        everyone.wait()  # freeing its memory would disturb the next
