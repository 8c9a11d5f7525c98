"""Takes generated Triton as far as PTX.

It runs Triton's stages itself, since `triton.compile` keeps a cache of its own and chooses its own ptxas.
"""

from __future__ import annotations

import itertools
import linecache
import os
import pickle
import subprocess
import sys
from typing import Any, NamedTuple

from fusee.backends.triton import workarounds
from fusee.backends.triton.generate import HEADER, TritonKernel
from fusee.ir.errors import CompilerError
from fusee.ir.targets.gpu import WARP

WAIT = "griddepcontrol.wait;"
_modules = itertools.count()


class Job(NamedTuple):
    kernel: TritonKernel
    capability: int
    ptxas_version: tuple[int, ...]
    options: dict[str, Any]  # Triton's


class Ptx(NamedTuple):
    text: str
    threads: int
    shared_bytes: int


def define(text: str) -> dict[str, Any]:
    """Runs generated source. `triton.jit` reads its function's source back, which linecache supplies."""
    source, name = f"{HEADER}\n\n{text}", f"<fusee kernel {next(_modules)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "fusee_kernels", "__file__": name}
    exec(compile(source, name, "exec"), namespace)
    return namespace


def waiting(ptx: str) -> str:
    """A kernel that may start early. Each thread first waits until the kernel before has ended."""
    body = ptx.index("{", ptx.index(".entry")) + 1
    return f"{ptx[:body]}\n{WAIT}{ptx[body:]}"


def child_process(module: str, interprets: bool) -> subprocess.Popen[bytes]:
    """Runs `module` with Triton's interpreter on or off, which can't be changed once Triton is imported."""
    settings = {"TRITON_INTERPRET": str(int(interprets)), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    words = [sys.executable, "-P", "-m", module]
    return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | settings)


def to_ptx(job: Job) -> Ptx:
    import triton

    if not triton.knobs.runtime.interpret and isinstance(triton.language.sum, triton.JITFunction):
        return _in_this_process(job)
    with child_process(__name__, interprets=False) as child:  # the user has this process's Triton interpreting
        reply = child.communicate(pickle.dumps(job))[0]
    if child.returncode:
        raise CompilerError(f"Triton could not compile a kernel:\n{job.kernel.text}")
    return Ptx(*pickle.loads(reply))


def _in_this_process(job: Job, tries: int = 10) -> Ptx:
    namespace = define(job.kernel.text)
    try:
        return _run_stages(namespace[job.kernel.name], job)
    except Exception as error:
        if tries > 1 and workarounds.is_worth_retrying(error):
            return _in_this_process(job, tries - 1)
        raise CompilerError(f"Triton could not compile a kernel: {error}\n{job.kernel.text}") from error
    finally:
        del linecache.cache[namespace["__file__"]]


def _run_stages(function: Any, job: Job) -> Ptx:
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend, ptx_get_version
    from triton.compiler import ASTSource

    target = GPUTarget("cuda", job.capability, WARP)
    backend = CUDABackend(target)
    ptx_version = ptx_get_version("{}.{}".format(*job.ptxas_version))
    options = backend.parse_options(job.options | {"ptx_version": ptx_version, "arch": f"sm{job.capability}"})
    hints = {(position,): [["tt.divisibility", divisor]] for position, divisor in job.kernel.divisors.items()}
    source = ASTSource(function, job.kernel.signature, {}, hints)

    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    metadata = {"target": target, **vars(options)}

    def first_stage() -> Any:
        codegen = workarounds.with_short_products(backend.get_codegen_implementation(options))
        return stages["ttir"](source.make_ir(target, options, codegen, backend.get_module_map(), context), metadata)

    has_one_warp = [side.block for side in job.kernel.blocks.sides] == [WARP]
    module = workarounds.lay_out(backend.make_ttgir, has_one_warp, first_stage, metadata, options, job.capability)
    for name in ("llir", "ptx"):
        module = stages[name](module, metadata)
    assert not metadata["global_scratch_size"], "kernels are launched without scratch memory"
    return Ptx(module, WARP * metadata["num_warps"], metadata["shared"])


if __name__ == "__main__":
    pickle.dump(tuple(_in_this_process(pickle.load(sys.stdin.buffer))), sys.stdout.buffer)
