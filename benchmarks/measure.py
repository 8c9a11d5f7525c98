"""One contestant's process, started by run.py: times and checks each workload, and writes a JSON record for each."""

import faulthandler
import json
import statistics
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from contestants import CONTESTANTS, Contestant
from reference import Case, leaves

# Has "status": "ok", "wrong", "failed" or "not installed". All but "ok" come with a "problem".
Record = dict[str, Any]

MIN_SAMPLES = 5
MIN_SAMPLE_SECONDS = 1e-3


@dataclass(frozen=True)
class Job:
    contestant: str
    device: str
    suite: str
    workloads: list[str]
    reference_dir: str
    record_dir: str
    budget: float  # seconds of steady-state timing per workload; 0 times the first call only
    timeout: float

    def record_path(self, workload: str) -> Path:
        return Path(self.record_dir, f"{workload}.json")


def steady_state(call: Callable[[], Any], budget: float) -> list[float]:
    """Returns samples of the seconds per call."""

    def sample(batch: int, seconds: float, at_least: int) -> list[float]:
        samples: list[float] = []
        deadline = perf_counter() + seconds
        while len(samples) < at_least or perf_counter() < deadline:
            start = perf_counter()
            for _ in range(batch):
                call()
            samples.append((perf_counter() - start) / batch)
        return samples

    warm_up = sample(1, budget / 4, at_least=2)
    return sample(max(1, int(MIN_SAMPLE_SECONDS / min(warm_up))), budget, MIN_SAMPLES)


def measure(contestant: Contestant, case: Case, budget: float) -> Record:
    f, host_args = case.build(contestant.xp)
    if contestant.device == "cpu":
        # Pages mapped from a file are not what a user's arrays live in.
        host_args = [x.copy("K") if isinstance(x, np.ndarray) else x for x in host_args]
    args = [contestant.place(x) if isinstance(x, np.ndarray) else x for x in host_args]
    wait = contestant.wait
    wait(args)
    compiled = contestant.compile(f)

    def call() -> Any:
        result = compiled(*args)
        wait(result)
        return result

    def mismatch(result: Any) -> str | None:
        return case.mismatch([contestant.to_numpy(x) for x in leaves(result)])

    start = perf_counter()
    result = call()
    record: Record = {"status": "ok", "first_call_ms": 1e3 * (perf_counter() - start)}
    problem = mismatch(result)
    del result
    if budget:
        samples = [1e3 * seconds for seconds in steady_state(call, budget)]
        record.update(ms=statistics.median(samples), min_ms=min(samples), max_ms=max(samples), samples=len(samples))
        # Later calls take other paths than the first: cached launches, reused buffers.
        problem = problem or mismatch(call())
        record.update(contestant.stats(compiled, args))
    if problem:
        record.update(status="wrong", problem=problem)
    return record


def main(job: Job) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(job.timeout, exit=True)
    contestant = CONTESTANTS[job.contestant](job.device)
    for name in job.workloads:
        faulthandler.dump_traceback_later(job.timeout, exit=True)
        # Initialises the device. If the last workload broke it, this ends the process and run.py starts another.
        contestant.wait(contestant.place(np.zeros(1, np.float32)))
        # Left empty, the record tells run.py which workload crashed or hung.
        job.record_path(name).touch()
        case = Case(job.suite, name, job.device == "cuda", Path(job.reference_dir))
        try:
            record = measure(contestant, case, job.budget)
        except Exception as error:  # noqa: BLE001 (any failure is a result to report)
            summary = f"{type(error).__name__}: {error}".splitlines()[0]
            record = {"status": "failed", "problem": summary, "log": traceback.format_exc()}
        job.record_path(name).write_text(json.dumps(record))


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
