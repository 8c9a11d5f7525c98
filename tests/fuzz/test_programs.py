"""Random programs against plain NumPy. For a long run, which is cut into batches that spread over processes:

FUSEE_FUZZ_COUNT=10000 FUSEE_FUZZ_SEED=1 pytest tests/fuzz/test_programs.py -n 12 -k "c-"

The others are `-m gpu`, `-k interpreter` and `-k cubins`, and the count is for each. `FUSEE_FUZZ_LARGE` is the share of
programs with large arguments. A failure prints a shrunk program, for `test_found.py`. If the process dies instead, it
is `running.py` in the test's temporary folder.

To look for races, run `-k c-nests` under `setarch -R`, with CC="gcc -fsanitize=thread", FUSEE_NUM_THREADS=4,
TSAN_OPTIONS=halt_on_error=1 and LD_PRELOAD=$(gcc -print-file-name=libtsan.so).
"""

import os

import hypothesis
import pytest
from fuzz.control import control_flow
from fuzz.differential import CUBIN, find_fault, shrink
from fuzz.nests import nests
from fuzz.programs import programs

COUNT, SEED = int(os.environ.get("FUSEE_FUZZ_COUNT", 0)), int(os.environ.get("FUSEE_FUZZ_SEED", 0))
BATCH = 50
BATCHES = range(max(1, -(-COUNT // BATCH)))
# The number of programs in a quick run, the most elements in an argument, and the most trips in a nest.
EFFORT = {
    "numpy": (30, 2000, 200),
    "c": (30, 700_000, 3000),
    "triton-interpreter": (20, 42_000, 30),
    "triton": (50, 700_000, 3000),
    CUBIN: (6, 700_000, 3000),
}


def run_batch(backend, batch, folder, kind):
    quick, most_elements, most_trips = EFFORT[backend]
    reports = []

    # Hypothesis would shrink the random choices, at a compile for each try. Shrinking the text takes far fewer.
    @hypothesis.seed(f"{SEED} {batch} {backend}")
    @hypothesis.settings(
        max_examples=min(BATCH, COUNT - batch * BATCH) if COUNT else quick,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(kind(most_elements if kind is programs else most_trips))
    def run(source):
        (folder / "running.py").write_text(source)
        if fault := find_fault(source, backend):
            source, fault = shrink(source, backend, fault)
            reports.append(f"{fault.kind}, {fault.detail}\n{source}")

    run()
    if reports:
        pytest.fail("\n\n".join(reports), pytrace=False)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("kind", [programs, nests, control_flow])
def test_agrees_with_numpy(backend, kind, batch, tmp_path):
    run_batch(backend, batch, tmp_path, kind)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("kind", [programs, nests, control_flow])
def test_compiles_to_cubins(kind, batch, tmp_path):
    run_batch(CUBIN, batch, tmp_path, kind)
