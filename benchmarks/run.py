"""Times fusee beside NumPy or CuPy, jax.jit and torch.compile, and checks every result against NumPy.

The exit status is 1 if fusee takes part and doesn't get every workload right.
"""

import argparse
import dataclasses
import importlib
import importlib.util
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter

import machine
import report
from contestants import CONTESTANTS
from measure import Job, Record
from reference import Case

HERE = Path(__file__).resolve().parent
CACHE_VARIABLES = ("FUSEE_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUPY_CACHE_DIR")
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
    add("--timeout", type=float, default=120, metavar="SECONDS", help="limit per workload (default: %(default)s)")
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


def compete(job: Job, caches: Path) -> dict[str, Record]:
    """Runs the job in a new process, and what a crash leaves of it in another."""
    if importlib.util.find_spec(job.contestant) is None:
        return {name: {"status": "not installed", "problem": f"no module {job.contestant}"} for name in job.workloads}
    environment = os.environ | {variable: str(caches / variable.lower()) for variable in CACHE_VARIABLES}
    for variable in CACHE_VARIABLES:
        Path(environment[variable]).mkdir(parents=True, exist_ok=True)
    log_path = Path(job.record_dir, "log")
    log_path.parent.mkdir(parents=True)

    records: dict[str, Record] = {}
    while pending := [name for name in job.workloads if name not in records]:
        command = [sys.executable, str(HERE / "measure.py"), json.dumps(vars(job) | {"workloads": pending})]
        with log_path.open("w") as log:
            status = subprocess.run(command, env=environment, stdout=log, stderr=log, check=False).returncode
        output = log_path.read_text(errors="replace")
        death = {"status": "failed", "problem": _cause_of_death(status, output), "log": output[-10_000:]}
        started = [name for name in pending if job.record_path(name).exists()]
        for name in started:
            text = job.record_path(name).read_text()
            records[name] = json.loads(text) if text else death
        if not started:
            records.update(dict.fromkeys(pending, death))
    return records


def _cause_of_death(status: int, output: str) -> str:
    if status < 0:
        return f"killed by signal {-status}"
    if "Timeout (" in output:  # faulthandler's words
        return "ran past --timeout"
    last_line = output.strip().rpartition("\n")[2]
    return f"exit status {status}: {last_line}"


def run_contestants(options: argparse.Namespace, scratch: Path) -> report.Results:
    references = options.reference_dir or scratch / "references"
    prepare([Case(options.suite, name, options.device == "cuda", references) for name in options.workloads])
    if options.threads:
        confine(options.threads)

    results: report.Results = {}
    for name in options.contestants:
        start = perf_counter()
        job = Job(
            contestant=name,
            device=options.device,
            suite=options.suite,
            workloads=options.workloads,
            reference_dir=str(references),
            record_dir=str(scratch / name / "records"),
            budget=options.budget,
            timeout=options.timeout,
        )
        results[name] = compete(job, caches=scratch / name)
        if name == "fusee" and (working := [w for w, record in results[name].items() if record["status"] == "ok"]):
            again = dataclasses.replace(job, workloads=working, record_dir=str(scratch / name / "warm"), budget=0)
            results[report.FUSEE_WARM] = compete(again, caches=scratch / name)
        print(f"{report.LABELS[name]}: {perf_counter() - start:.0f} s", file=sys.stderr)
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
