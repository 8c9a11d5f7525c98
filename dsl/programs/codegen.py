"""Joins the backends to the runtime: a plan's kernels as source, and then as machine code."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fusee.backends import cache
from fusee.backends.c import compiler as c_compiler
from fusee.backends.c import generate as c
from fusee.backends.c import nests as c_nests
from fusee.backends.text import comment
from fusee.backends.triton import compiler as triton_compiler
from fusee.backends.triton import generate as triton
from fusee.backends.triton import interpreter
from fusee.backends.triton import nests as triton_nests
from fusee.backends.triton.blocks import Blocks
from fusee.backends.triton.rivals import rivals_of
from fusee.ir.errors import CompilerError
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.plan.explain import loops_of, source_lines
from fusee.ir.plan.planner import is_dumped
from fusee.ir.plan.steps import Launch, Nest, Plan
from fusee.programs import progress
from fusee.runtime import devices, support
from fusee.runtime.machines import CpuKernel, CpuNest, GpuKernel, Machine, PythonKernel

FILE_CHARACTERS = 6000  # of C that is worth a compiler process of its own


class Contest(NamedTuple):
    blocks: list[Blocks]  # the estimates' choice, and then its rivals
    entry: str  # of the disk cache, which holds the winner's number


class Code:
    def __init__(self, plan: Plan, fast_math: bool) -> None:
        self.is_interpreted, self.tuning, self.fast_math = (
            plan.options.interprets_triton,
            plan.options.tuning,
            fast_math,
        )
        self.is_exact = not (plan.options.facts or self.tuning.gpu.has_few_blocks)  # it serves one set of sizes
        self.undecided: dict[Kernel, Contest] = {}
        self.launches: dict[Kernel, list[Launch]] = {}
        for launch in plan.launches:
            self.launches.setdefault(launch.binding.kernel, []).append(launch)
        self.names: dict[Kernel | Nest, str] = {kernel: f"kernel{n}" for n, kernel in enumerate(self.launches)}
        self.names |= {nest: f"nest{number}" for number, nest in enumerate(plan.nests)}
        self.c: dict[Kernel, c.CKernel] = {}
        self.c_nests: dict[Nest, c_nests.CNest] = {}
        self.triton: dict[Kernel | Nest, triton.TritonKernel] = {}
        for each, name in self.names.items():
            is_c = self._device(each) == "cpu" and not self.is_interpreted
            match each:
                case Kernel() if is_c:
                    self.c[each] = c.generate(each, name, self.tuning)
                case Kernel():
                    self.triton[each] = triton.generate(each, name, fast_math, self.tuning)
                case Nest() if is_c:
                    self.c_nests[each] = c_nests.generate(each, name, self.c, self.tuning.cpu)
                case Nest():
                    self.triton[each] = triton_nests.generate(each, name, fast_math, self.tuning.gpu)
        self._c_texts: dict[Kernel | Nest, str] = {each: code.text for each, code in self.c.items()}
        self._c_texts |= {nest: code.text for nest, code in self.c_nests.items()}
        if is_dumped("choices"):
            print("--- choices", *self.choices(), sep="\n", file=sys.stderr)

    def choices(self) -> list[str]:
        """How each kernel meets the hardware."""
        tilings = [f"{code.name}: {code.tiling}" for code in self.c.values()]
        return tilings + [f"{code.name}: {code.blocks}" for code in self.triton.values()]

    def _device(self, code: Kernel | Nest) -> str:
        return code.device if isinstance(code, Nest) else self.launches[code][0].device

    def source(self) -> str:
        """With the user's lines as comments. They are left out of what is compiled and cached."""
        parts = []
        triton_texts = {each: code.text for each, code in self.triton.items()}
        for header, marker, texts in ((triton.HEADER, "#", triton_texts), (c.HEADER, "//", self._c_texts)):
            if texts:
                parts.append(header)
            for each, text in texts.items():
                parts.append("".join(comment(marker, line) + "\n" for line in self._heading(each)) + text)
        return "\n".join(parts)

    def _heading(self, code: Kernel | Nest) -> list[str]:
        if isinstance(code, Nest):
            return [self.names[code], *source_lines([line for step in code.steps for line in step.lines])]
        launches = self.launches[code]
        repeats = f", launched {len(launches)} times" if len(launches) > 1 else ""
        lines = source_lines([line for launch in launches for line in launch.lines])
        return [f"{self.names[code]}: {loops_of(code)}{repeats}", *lines]

    def build(self) -> Callable[[], dict[Kernel | Nest, Machine]]:
        """Compiles everything. The function that it returns loads it, which needs the GPU if there is GPU code."""
        files = self._c_files()
        jobs: list[Callable[[], Any]] = [functools.partial(self._build_c, file) for file in files]
        if not self.is_interpreted:
            jobs += [functools.partial(self._build_cubin, kernel) for kernel in self.triton]
        if not support.is_loaded() and (self._c_texts or self.is_interpreted or devices.is_started()):
            jobs.append(support.load)
        built = _in_parallel(jobs)
        return functools.partial(self._load, dict(zip(map(tuple, files), built)), built[len(files) :])

    def _c_files(self) -> list[list[Kernel | Nest]]:
        """Dealt out by size alone, so that the cache's keys don't depend on the number of cores."""
        files: list[list[Kernel | Nest]] = []
        size = FILE_CHARACTERS
        for kernel, text in self._c_texts.items():
            if size >= FILE_CHARACTERS:
                files.append([])
                size = 0
            files[-1].append(kernel)
            size += len(text)
        return files

    def _build_c(self, kernels: Sequence[Kernel | Nest]) -> Path:
        return c_compiler.build_library(c.HEADER + "".join(self._c_texts[kernel] for kernel in kernels), self.fast_math)

    def _build_cubin(self, kernel: Kernel | Nest) -> triton_compiler.Cubin:
        card = devices.card(self._device(kernel))
        if isinstance(kernel, Nest):
            return triton_compiler.build_cubin(self.triton[kernel], card, self.fast_math)
        self.triton[kernel], cubin = self._fitted(kernel, self._winner(kernel))
        return cubin

    def _fitted(self, kernel: Kernel, blocks: Blocks | None) -> tuple[triton.TritonKernel, triton_compiler.Cubin]:
        code = self.triton[kernel]
        if blocks:
            code = triton.generate(kernel, code.name, self.fast_math, self.tuning, blocks)
        card = devices.card(self._device(kernel))
        return triton_compiler.build_to_fit(kernel, code, card, self.fast_math, self.tuning)

    def work_of(self, launch: Launch) -> float:
        """On a GPU, in the bytes that memory would move meanwhile."""
        kernel = launch.kernel
        if kernel.multiplies:  # on tensor cores its terms cost far less, and too high a guess would hurry the rivals
            return kernel.traffic
        return max(kernel.traffic, kernel.size * kernel.point_cost * self.tuning.gpu.addition_bytes)

    def _winner(self, kernel: Kernel) -> Blocks | None:
        """Of an earlier contest, if a rival won. If none has been held, the kernel is left undecided."""
        code, gpu = self.triton[kernel], self.tuning.gpu
        if not self.is_exact or self.fast_math:  # fast maths may round otherwise in another block
            return None
        if max(map(self.work_of, self.launches[kernel])) < gpu.least_contested_work:
            return None
        if not (rivals := rivals_of(kernel, code.blocks, gpu)):
            return None
        entry = f"fusee-{cache.key_of(code.text, repr(rivals), repr(devices.card(self._device(kernel))))}.txt"
        if found := cache.find(entry):
            return [None, *rivals][int(found[1])]
        self.undecided[kernel] = Contest([code.blocks, *rivals], entry)
        return None

    def rival(self, kernel: Kernel, number: int) -> GpuKernel:
        return self._on_gpu(kernel, *self._fitted(kernel, self.undecided[kernel].blocks[number]))

    def decide(self, kernel: Kernel, winner: int) -> None:
        cache.fetch(self.undecided[kernel].entry, str(winner).encode)

    def _on_gpu(self, kernel: Kernel | Nest, code: triton.TritonKernel, cubin: triton_compiler.Cubin) -> GpuKernel:
        function = _gpu_function(self._device(kernel), cubin.code, code.name, cubin.shared_bytes)
        programs = functools.partial(_programs, kernel, code)
        return GpuKernel(function, cubin.threads, cubin.shared_bytes, programs, code.symbols)

    def _load(
        self, libraries: dict[tuple[Kernel | Nest, ...], Path], cubins: Sequence[Any]
    ) -> dict[Kernel | Nest, Machine]:
        machines: dict[Kernel | Nest, Machine] = {}
        for kernels, path in libraries.items():
            try:
                library = support.Library(path if path.exists() else self._build_c(kernels))
            except OSError as error:
                raise CompilerError(
                    f"compiled code can't be loaded ({error}). Set FUSEE_CACHE_DIR to another folder."
                ) from None
            for each in kernels:
                address = library.address(self.names[each])
                if isinstance(each, Nest):
                    machines[each] = CpuNest(address, self.c_nests[each].calls, self.c_nests[each].symbols)
                else:
                    _, _, tiling, symbols = self.c[each]
                    machines[each] = CpuKernel(address, tiling.tasks, list(tiling.tiles.values()), symbols)
        for number, (kernel, code) in enumerate(self.triton.items()):
            if self.is_interpreted:
                programs = functools.partial(_programs, kernel, code)
                machines[kernel] = PythonKernel(functools.partial(interpreter.run, code), programs, code.symbols)
            else:
                machines[kernel] = self._on_gpu(kernel, code, cubins[number])
        return machines


_gpu_function = functools.lru_cache(1024)(devices.GpuFunction)


def _programs(kernel: Kernel | Nest, code: triton.TritonKernel, extents: Sequence[int]) -> int:
    return kernel.programs if isinstance(kernel, Nest) else code.blocks.programs(extents)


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
