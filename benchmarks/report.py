"""Turns the records of a run into speed-ups and Markdown tables."""

import statistics
from collections.abc import Sequence
from typing import Any

from contestants import CONTESTANTS
from measure import Record

# Records by contestant, then by workload.
Results = dict[str, dict[str, Record]]

FUSEE_WARM = "fusee_warm_cache"
LABELS = {name: contestant.label for name, contestant in CONTESTANTS.items()} | {FUSEE_WARM: "fusee, warm cache"}
# These measure a call's overhead and the machine's memory, so they stay out of means and of the worst case.
COPY = "plain_copy"
UNCOUNTED = "tiny_call", COPY


def summarise(results: Results) -> dict[str, Any]:
    peers = [name for name in results if name not in ("fusee", FUSEE_WARM)]
    rivals = {LABELS[name]: [name] for name in peers if name in ("numpy", "cupy")} | {"fastest peer": peers}
    speedups = {label: _speedups(results, names, "ms") for label, names in rivals.items()}
    speedups["fastest peer, in latency"] = _speedups(results, peers, "latency_ms")
    first_calls = {
        name: [record["first_call_ms"] for record in records.values() if "first_call_ms" in record]
        for name, records in results.items()
    }
    return {
        "speedup_over": {label: speedup for label, speedup in speedups.items() if speedup["workloads"]},
        "median_first_call_ms": {name: statistics.median(times) for name, times in first_calls.items() if times},
    }


def markdown(run: dict[str, Any]) -> str:
    results, summary = run["results"], run["summary"]
    first_calls = summary["median_first_call_ms"]
    sections = [
        _problems(results),
        f"Median ms per call on {run['device']}, and fusee's speed-up:",
        _times(results, run["workloads"], summary["speedup_over"]),
        _means(run["workloads"], summary["speedup_over"]),
        _table(
            ["First call", *(LABELS[name] for name in results)],
            [["median ms", *(_number(first_calls[name]) if name in first_calls else "-" for name in results)]],
        ),
        _machine(run["machine"]),
    ]
    return "\n\n".join(filter(None, sections))


def _speedups(results: Results, peers: Sequence[str], measure: str) -> dict[str, Any]:
    ratios = {}
    for workload, record in results.get("fusee", {}).items():
        # A peer with a wrong result still counts, so that our tolerance can never flatter fusee.
        times = [results[peer][workload][measure] for peer in peers if measure in results[peer][workload]]
        if times and record["status"] == "ok":
            ratios[workload] = min(times) / record[measure]
    counted = {workload: ratio for workload, ratio in ratios.items() if workload not in UNCOUNTED}
    return {
        "workloads": ratios,
        "counted": len(counted),
        "geometric_mean": statistics.geometric_mean(counted.values()) if counted else None,
        "worst": min(counted, key=counted.__getitem__, default=None),
    }


def _times(results: Results, workloads: Sequence[str], speedups: dict[str, Any]) -> str:
    names = [name for name in results if name != FUSEE_WARM]
    header = ["Workload", *(LABELS[name] for name in names), *(f"Over {label}" for label in speedups)]
    if "fusee" in results:
        header += ["Kernels", "Library calls", "Temp MB"]
        header += ["Share of a copy's bandwidth"] if COPY in workloads else []
    rows = []
    for workload in workloads:
        row = [workload, *(_time(results[name][workload]) for name in names)]
        row += [_ratio(speedup["workloads"].get(workload)) for speedup in speedups.values()]
        if "fusee" in results:
            record = results["fusee"][workload]
            row += [str(record.get("kernels", "-")), str(record.get("library_calls", "-"))]
            row.append(_number(record["temp_bytes"] / 1e6) if "temp_bytes" in record else "-")
            if COPY in workloads:
                row.append(f"{_bandwidth(record) / max(_bandwidth(each[COPY]) for each in results.values()):.0%}")
        rows.append(row)
    return _table(header, rows)


def _bandwidth(record: Record) -> float:
    """Of the arguments and the results alone."""
    return record["bytes"] / record["ms"] if "ms" in record else 0


def _means(workloads: Sequence[str], speedups: dict[str, Any]) -> str:
    total = sum(workload not in UNCOUNTED for workload in workloads)
    rows = [
        [
            f"over {label}",
            _ratio(speedup["geometric_mean"]),
            f"{speedup['worst']}, {_ratio(speedup['workloads'][speedup['worst']])}",
            f"{speedup['counted']} of {total}",
        ]
        for label, speedup in speedups.items()
        if speedup["counted"]
    ]
    return _table(["Speed-up", "Geometric mean", "Worst", "Workloads"], rows) if rows else ""


def _problems(results: Results) -> str:
    lines = []
    for name, records in results.items():
        affected: dict[str, list[str]] = {}
        for workload, record in records.items():
            if record["status"] in ("wrong", "failed"):
                affected.setdefault(f"{record['status']}: {record['problem'][:200]}", []).append(workload)
        lines += [f"- {LABELS[name]} ({', '.join(workloads)}) {problem}" for problem, workloads in affected.items()]
    return "\n".join(lines)


def _machine(machine: dict[str, Any]) -> str:
    hardware = [machine["cpu"], f"{machine['cores']} cores", machine["gpu"]]
    software = [*(f"{name} {version}" for name, version in machine["versions"].items()), machine["c_compiler"]]
    return f"Hardware: {', '.join(filter(None, hardware))}.\nVersions: {', '.join(filter(None, software))}."


def _time(record: Record) -> str:
    if "ms" not in record:
        return record["status"]
    return _number(record["ms"]) + (" WRONG" if record["status"] == "wrong" else "")


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])
