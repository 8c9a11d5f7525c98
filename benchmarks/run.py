"""Times fusee beside NumPy or CuPy, jax.jit and torch.compile, and checks every result against NumPy.

The exit status is 1 if fusee takes part and doesn't get every workload right.
"""

import argparse
import importlib
import importlib.util
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from time import perf_counter

import machine
import report
from contestants import CONTESTANTS
from measure import Process, Record
from reference import Case
from report import Results

HERE = Path(__file__).resolve().parent
TURNS = 5
THREAD_VARIABLES = ("FUSEE_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--workloads", nargs="+", metavar="A,B", help="default: all in the suite")
    add("--contestants", nargs="+", metavar="A,B", help=f"of {', '.join(CONTESTANTS)}; default: all for the device")
    add("--suite", default="workloads", metavar="MODULE", help="a module in this folder that defines WORKLOADS")
    add("--json", type=Path, metavar="FILE", help="write all numbers, and the log of each failure, to this file")
    add("--threads", type=int, metavar="N", help="confine every contestant to this many cores")
    add("--reference-dir", type=Path, metavar="DIR", help="keep inputs and expected results here between runs")
    add("--budget", type=float, default=0.3, metavar="SECONDS", help="timing per workload (default: %(default)s)")
    add("--at-once", type=int, metavar="N", help="compile so many workloads at once. They are still timed in turn.")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="limit per turn (default: %(default)s)")
    options = parser.parse_args()

    def choose(option: str, known: list[str]) -> list[str]:
        names = list(dict.fromkeys(",".join(getattr(options, option) or known).split(",")))
        if unknown := [name for name in names if name not in known]:
            parser.error(f"--{option}: {', '.join(unknown)} is not among {', '.join(known)}")
        return names

    options.suite = Path(options.suite).stem
    if not (HERE / f"{options.suite}.py").exists():
        parser.error(f"--suite: there is no {options.suite}.py in {HERE}")
    options.workloads = choose("workloads", list(importlib.import_module(options.suite).WORKLOADS))
    options.contestants = choose("contestants", [n for n, c in CONTESTANTS.items() if options.device in c.devices])
    if options.threads is not None and not 1 <= options.threads <= machine.usable_cores():
        parser.error(f"--threads must be from 1 to {machine.usable_cores()}")
    if options.budget <= 0 or options.timeout <= 0:
        parser.error("--budget and --timeout must be positive")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


def prepare(cases: list[Case]) -> None:
    start = perf_counter()
    with ProcessPoolExecutor(min(len(cases), machine.usable_cores()), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(Case.prepare, cases))
    print(f"inputs and references: {perf_counter() - start:.0f} s", file=sys.stderr)


def confine(threads: int) -> None:
    """Limits the processes started from here on."""
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
    # XLA has no such variable: it sizes its pool by affinity.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])


def compete(options: argparse.Namespace, cases: list[Case], names: list[str], scratch: Path, turns: int) -> Results:
    """Runs each case under each contestant. One that fails starts afresh for the next case."""
    results: Results = {name: {} for name in names}
    running: dict[tuple[int, str], Process] = {}
    width = options.at_once or 1
    try:
        for first in range(0, len(cases), width):
            group = cases[first : first + width]
            seats = list(itertools.product(range(len(group)), names))
            empty = [seat for seat in seats if seat not in running]
            running |= {(n, name): Process(name, options.device, scratch / name, options.timeout) for n, name in empty}
            records = {seat: running[seat].answer() if seat in empty else None for seat in seats}
            ready = [seat for seat in seats if not records[seat]]
            with ThreadPoolExecutor(len(seats) if options.at_once else 1) as pool:
                answers = pool.map(Process.ask, map(running.get, ready), [group[n] for n, _ in ready])
                records |= zip(ready, answers)
            for number in range(len(group)):
                for seat in [(number, name) for name in names] * turns:
                    records[seat] = records[seat] or running[seat].ask(options.budget / TURNS)
            for number, name in seats:
                record = results[name][group[number].name] = records[number, name] or running[number, name].ask(0)
                if record["status"] == "failed":
                    running.pop((number, name)).stop(patience=0)
    finally:
        with ThreadPoolExecutor() as pool:
            pool.map(Process.stop, running.values())
    return results


def run_contestants(options: argparse.Namespace, scratch: Path) -> Results:
    references = options.reference_dir or scratch / "references"
    cases = [Case(options.suite, name, options.device == "cuda", references) for name in options.workloads]
    prepare(cases)
    if options.threads:
        confine(options.threads)
    installed = [name for name in options.contestants if importlib.util.find_spec(name)]
    results = compete(options, cases, installed, scratch, TURNS)
    for name in options.contestants:
        absent: Record = {"status": "not installed", "problem": f"no module {name}"}
        results.setdefault(name, dict.fromkeys(options.workloads, absent))
    if working := [case for case in cases if "fusee" in installed and results["fusee"][case.name]["status"] == "ok"]:
        results[report.FUSEE_WARM] = compete(options, working, ["fusee"], scratch, turns=0)["fusee"]
    return results


def main() -> int:
    options = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="fusee-benchmarks-", ignore_cleanup_errors=True) as scratch:
        results = run_contestants(options, Path(scratch))
    run = {
        "device": options.device,
        "suite": options.suite,
        "workloads": options.workloads,
        "machine": machine.describe(options.device),
        "summary": report.summarise(results),
        "results": results,
    }
    if options.json:
        options.json.write_text(json.dumps(run, indent=1) + "\n")

    ours = [record for name in ("fusee", report.FUSEE_WARM) for record in results.get(name, {}).values()]
    if log := next((record["log"] for record in ours if "log" in record), None):
        print(f"fusee's first failure:\n{log}", file=sys.stderr)
    print(f"\n{report.markdown(run)}")
    return int(any(record["status"] != "ok" for record in ours))


if __name__ == "__main__":
    sys.exit(main())
