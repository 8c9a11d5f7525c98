"""One contestant's process. run.py gives each a turn at a time, so that a machine's slow spells fall on all alike."""

import faulthandler
import multiprocessing
import os
import statistics
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from contestants import CONTESTANTS, Contestant
from reference import Case, leaves

# Has "status": "ok", "wrong", "failed" or "not installed". All but "ok" come with a "problem".
Record = dict[str, Any]

CACHE_VARIABLES = ("FUSEE_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUPY_CACHE_DIR")
MIN_SAMPLE_SECONDS = 1e-3
QUEUED = 10  # calls before each wait on a GPU, so that dispatch overlaps kernels as it does in a real program


class Trial:
    """One workload under one contestant. Making it is the first call."""

    def __init__(self, contestant: Contestant, case: Case) -> None:
        self.contestant, self.case, self.samples, self.latencies = contestant, case, list[float](), list[float]()
        f, host_args = case.build(contestant.xp)
        if contestant.device == "cpu":
            # Pages mapped from a file are not what a user's arrays live in.
            host_args = [x.copy("K") if isinstance(x, np.ndarray) else x for x in host_args]
        self.args = [contestant.place(x) if isinstance(x, np.ndarray) else x for x in host_args]
        contestant.wait(self.args)
        self.compiled = contestant.compile(f)
        start = perf_counter()
        result = self.call()
        self.first_call = perf_counter() - start
        self.problem = self.mismatch(result)
        arrays = [*host_args, *map(contestant.to_numpy, leaves(result))]
        self.nbytes = sum(x.nbytes for x in arrays if isinstance(x, np.ndarray))

    def call(self) -> Any:
        result = self.compiled(*self.args)
        self.contestant.wait(result)
        return result

    def call_queued(self) -> None:
        for _ in range(QUEUED - 1):
            self.compiled(*self.args)
        self.call()  # every contestant runs its calls in order

    def mismatch(self, result: Any) -> str | None:
        return self.case.mismatch([self.contestant.to_numpy(x) for x in leaves(result)])

    def time(self, seconds: float) -> None:
        """The warm-up refills the caches, and outlasts the spinning of the last contestant's threads."""
        warm_up = _sample(self.call, 1, seconds / 2)
        waited = _sample(self.call, max(1, int(MIN_SAMPLE_SECONDS / min(warm_up))), seconds)
        if self.contestant.device == "cpu":
            self.samples += waited
        else:
            self.latencies += waited
            self.samples += [total / QUEUED for total in _sample(self.call_queued, 1, seconds)]

    def finish(self) -> Record:
        record: Record = {"status": "ok", "first_call_ms": 1e3 * self.first_call, "bytes": self.nbytes}
        if ms := [1e3 * seconds for seconds in self.samples]:
            record.update(ms=statistics.median(ms), min_ms=min(ms), max_ms=max(ms), samples=len(ms))
            if self.latencies:
                record.update(latency_ms=1e3 * statistics.median(self.latencies))
            # Later calls take other paths than the first: cached launches, reused buffers.
            self.problem = self.problem or self.mismatch(self.call())
            record.update(self.contestant.stats(self.compiled, self.args))
        return record | ({"status": "wrong", "problem": self.problem} if self.problem else {})


def _sample(call: Callable[[], Any], batch: int, seconds: float) -> list[float]:
    samples: list[float] = []
    deadline = perf_counter() + seconds
    while not samples or perf_counter() < deadline:
        start = perf_counter()
        for _ in range(batch):
            call()
        samples.append((perf_counter() - start) / batch)
    return samples


def _serve(connection: Connection, name: str, device: str, folder: Path) -> None:
    for variable in CACHE_VARIABLES:
        (folder / variable.lower()).mkdir(exist_ok=True)
        os.environ[variable] = str(folder / variable.lower())
    with (folder / f"{os.getpid()}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable()
    contestant = CONTESTANTS[name](device)
    contestant.wait(contestant.place(np.zeros(1, np.float32)))  # initialises the device
    connection.send(None)
    while case := connection.recv():
        try:
            trial = Trial(contestant, case)
            while connection.send(None) or (seconds := connection.recv()):
                trial.time(seconds)
            record = trial.finish()
            del trial
            connection.send(record)
        except Exception as error:  # any failure is a result to report
            summary = f"{type(error).__name__}: {error}".splitlines()[0]
            connection.send({"status": "failed", "problem": summary, "log": traceback.format_exc()})
            return  # it may have broken the device


class Process:
    """Is sent a case, then the seconds of each turn, then 0. Only the last has an answer, unless one fails."""

    def __init__(self, name: str, device: str, folder: Path, timeout: float) -> None:
        self.folder, self.timeout = folder, timeout
        folder.mkdir(exist_ok=True)
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, name, device, folder))
        self.process.start()
        theirs.close()

    def ask(self, request: Case | float) -> Record | None:
        self.connection.send(request)
        return self.answer()

    def answer(self) -> Record | None:
        try:
            if self.connection.poll(self.timeout):
                return self.connection.recv()
            problem = "ran past --timeout"
        except (EOFError, ConnectionError):
            self.process.join()
            problem = f"exit status {self.process.exitcode}"
        log = (self.folder / f"{self.process.pid}.log").read_text(errors="replace")
        return {"status": "failed", "problem": problem, "log": log}

    def stop(self, patience: float = 10) -> None:
        if self.process.is_alive() and patience:
            self.connection.send(None)
        self.process.join(patience)
        self.process.kill()
