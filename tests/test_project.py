"""The layers, the imports and the package."""

import ast
import graphlib
import importlib.util
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = {"ir": {"ir"}, "backends": {"ir", "backends"}, "runtime": {"ir", "backends", "runtime"}}
DSL_PARTS = "modes tracing functions values control frontend programs arrays calling".split()
DSL_PARTS += ["transformations", "scientific", "namespaces", "exporting"]


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_follow_the_layers(folder):
    found = list(imports(folder))
    assert found
    for path, name in found:
        package, _, rest = name.partition(".")
        assert package != "fusee" or rest.partition(".")[0] in LAYERS[folder], f"{path} imports {name}"
        assert folder != "ir" or package in {"fusee", "numpy", *sys.stdlib_module_names}, f"{path} imports {name}"


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["fusee", *(part for part in parts if part not in ("dsl", "__init__"))])


def import_graph():
    """The modules of fusee that each one imports."""
    graph = {module_name(path): set() for folder in ["dsl", *LAYERS] for path in (ROOT / folder).rglob("*.py")}
    for path, name in (found for folder in ["dsl", *LAYERS] for found in imports(folder)):
        graph[module_name(path)] |= {name if name in graph else name.rpartition(".")[0]} & graph.keys()
    return graph


def test_imports_have_no_cycles():
    graph = import_graph()
    graph["fusee.ir.build"].remove("fusee.ir.ops")  # an op's derivative is made of ops, its own included
    graph["fusee.ir.ops.library_rules"].remove("fusee.ir.ops")
    graphlib.TopologicalSorter(graph).prepare()


def test_each_part_of_the_dsl_imports_only_those_before_it():
    for module, imported in import_graph().items():
        if (part := f"{module}.".split(".")[1]) in DSL_PARTS:
            later = [f"fusee.{each}." for each in DSL_PARTS[DSL_PARTS.index(part) + 1 :]]
            assert not [name for name in imported if f"{name}.".startswith(tuple(later))], module


@pytest.mark.parametrize("folder", ["dsl", *LAYERS])
def test_no_source_file_imports_torch_or_jax(folder):
    assert not [(path, name) for path, name in imports(folder) if name.split(".")[0] in ("torch", "jax", "jaxlib")]


WATCH_IMPORTS = """
import sys

class Watcher:
    def find_spec(self, name, path=None, target=None):
        assert name not in ("torch", "jax"), name

sys.meta_path.insert(0, Watcher())
import numpy as np, fusee

def f(x):
    return np.exp(x @ x).sum(0)

fusee.jit(f)(np.ones((3, 3)))
assert not {"triton", "cupy"} & set(sys.modules), "the CPU path loaded a GPU library"
fusee.jit(f, backend="triton").lower(np.ones((3, 3))).compile()
assert "triton" in sys.modules
"""


def test_torch_and_jax_are_never_imported(tmp_path):
    environment = os.environ | {"FUSEE_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", WATCH_IMPORTS], check=True, env=environment, cwd=tmp_path)


def test_the_wheel_is_whole_and_runs_the_demo_outside_the_checkout(tmp_path):
    source, site, folders = tmp_path / "source", tmp_path / "site", ["dsl", *LAYERS]
    for folder in folders:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    files = [path.relative_to(source).as_posix() for folder in folders for path in (source / folder).rglob("*.*")]
    build = "import setuptools.build_meta as backend; backend.build_wheel('..')"
    subprocess.run([sys.executable, "-P", "-c", build], check=True, cwd=source, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(site)
    assert packed == {"fusee/" + name.removeprefix("dsl/") for name in files}
    demo = (ROOT / "examples/demo.py").read_text() + f"assert fusee.__file__.startswith({str(site)!r})"
    path = filter(None, [str(site), os.environ.get("PYTHONPATH")])  # the dependencies may be on it
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
    output = subprocess.check_output([sys.executable, "-c", demo], env=environment, cwd=tmp_path, text=True)
    assert "The results match NumPy. Speed-up:" in output


def test_torch_and_jax_look_uninstalled_to_the_tests():
    assert not any(map(importlib.util.find_spec, ("torch", "jax")))
    pytest.importorskip("scipy.stats", exc_type=ModuleNotFoundError)  # it looks for both in sys.modules
