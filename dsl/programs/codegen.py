"""Joins the backends to the runtime: a plan's kernels as source, and then as machine code."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fusee.backends.c import compiler as c_compiler
from fusee.backends.c import generate as c
from fusee.backends.text import comment
from fusee.backends.triton import compiler as triton_compiler
from fusee.backends.triton import generate as triton
from fusee.backends.triton import interpreter
from fusee.ir.errors import CompilerError
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.plan.explain import loops_of, source_lines
from fusee.ir.plan.planner import is_dumped
from fusee.ir.plan.steps import Launch, Plan
from fusee.programs import progress
from fusee.runtime import devices, support
from fusee.runtime.machines import CpuKernel, GpuKernel, Machine, PythonKernel

FILE_CHARACTERS = 6000  # of C that is worth a compiler process of its own


class Code:
    def __init__(self, plan: Plan, fast_math: bool) -> None:
        self.is_interpreted, self.tuning, self.fast_math = (
            plan.options.interprets_triton,
            plan.options.tuning,
            fast_math,
        )
        self.launches: dict[Kernel, list[Launch]] = {}
        for launch in plan.launches:
            self.launches.setdefault(launch.binding.kernel, []).append(launch)
        self.names = {kernel: f"kernel{number}" for number, kernel in enumerate(self.launches)}
        self.c: dict[Kernel, c.CKernel] = {}
        self.triton: dict[Kernel, triton.TritonKernel] = {}
        for kernel, name in self.names.items():
            if self.launches[kernel][0].device == "cpu" and not self.is_interpreted:
                self.c[kernel] = c.generate(kernel, name, self.tuning)
            else:
                self.triton[kernel] = triton.generate(kernel, name, fast_math, self.tuning)
        if is_dumped("choices"):
            print("--- choices", *self.choices(), sep="\n", file=sys.stderr)

    def choices(self) -> list[str]:
        """How each kernel meets the hardware."""
        tilings = [f"{code.name}: {code.tiling}" for code in self.c.values()]
        return tilings + [f"{code.name}: {code.blocks}" for code in self.triton.values()]

    def source(self) -> str:
        """With the user's lines as comments. They are left out of what is compiled and cached."""
        parts = []
        for header, marker, generated in ((triton.HEADER, "#", self.triton), (c.HEADER, "//", self.c)):
            if generated:
                parts.append(header)
            for kernel, code in generated.items():
                launches = self.launches[kernel]
                repeats = f", launched {len(launches)} times" if len(launches) > 1 else ""
                title = f"{code.name}: {loops_of(kernel)}{repeats}"
                lines = source_lines([line for launch in launches for line in launch.lines])
                parts.append("".join(comment(marker, text) + "\n" for text in [title, *lines]) + code.text)
        return "\n".join(parts)

    def build(self) -> Callable[[], dict[Kernel, Machine]]:
        """Compiles everything. The function that it returns loads it, which needs the GPU if there is GPU code."""
        files = self._c_files()
        jobs: list[Callable[[], Any]] = [functools.partial(self._build_c, file) for file in files]
        if not self.is_interpreted:
            jobs += [functools.partial(self._build_cubin, kernel) for kernel in self.triton]
        if not support.is_loaded() and (self.c or self.is_interpreted or devices.is_started()):
            jobs.append(support.load)
        built = _in_parallel(jobs)
        return functools.partial(self._load, dict(zip(map(tuple, files), built)), built[len(files) :])

    def _c_files(self) -> list[list[Kernel]]:
        """Dealt out by size alone, so that the cache's keys don't depend on the number of cores."""
        files: list[list[Kernel]] = []
        size = FILE_CHARACTERS
        for kernel, code in self.c.items():
            if size >= FILE_CHARACTERS:
                files.append([])
                size = 0
            files[-1].append(kernel)
            size += len(code.text)
        return files

    def _build_c(self, kernels: Sequence[Kernel]) -> Path:
        return c_compiler.build_library(c.HEADER + "".join(self.c[kernel].text for kernel in kernels), self.fast_math)

    def _build_cubin(self, kernel: Kernel) -> triton_compiler.Cubin:
        card = devices.card(self.launches[kernel][0].device)
        self.triton[kernel], cubin = triton_compiler.build_to_fit(
            kernel, self.triton[kernel], card, self.fast_math, self.tuning
        )
        return cubin

    def _load(self, libraries: dict[tuple[Kernel, ...], Path], cubins: Sequence[Any]) -> dict[Kernel, Machine]:
        machines: dict[Kernel, Machine] = {}
        for kernels, path in libraries.items():
            try:
                library = support.Library(path if path.exists() else self._build_c(kernels))
            except OSError as error:
                raise CompilerError(
                    f"compiled code can't be loaded ({error}). Set FUSEE_CACHE_DIR to another folder."
                ) from None
            machines |= {k: CpuKernel(library.address(self.names[k]), self.c[k].tiling.tasks) for k in kernels}
        for number, (kernel, code) in enumerate(self.triton.items()):
            if self.is_interpreted:
                machines[kernel] = PythonKernel(functools.partial(_interpret, code))
            else:
                cubin = cubins[number]
                function = _gpu_function(self.launches[kernel][0].device, cubin.code, code.name, cubin.shared_bytes)
                machines[kernel] = GpuKernel(function, cubin.threads, cubin.shared_bytes, code.blocks.programs)
        return machines


_gpu_function = functools.lru_cache(1024)(devices.GpuFunction)


def _interpret(code: triton.TritonKernel, extents: Sequence[int], arguments: list[Any]) -> None:
    interpreter.run(code, code.blocks.programs(extents), arguments)


def _in_parallel(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    if len(jobs) < 2:
        with progress.shown(lambda: "compiling one file"):
            return [job() for job in jobs]
    from concurrent.futures import ThreadPoolExecutor  # slow to import

    pool = ThreadPoolExecutor(support.thread_count())
    try:
        futures = [pool.submit(job) for job in jobs]
        with progress.shown(lambda: f"compiled {sum(future.done() for future in futures)} of {len(jobs)} files"):
            return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
