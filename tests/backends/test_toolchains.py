"""Other cards, drivers, compilers and environments than the present ones."""

import os
import platform
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from oracle import assert_same, check, sample

import fusee
from fusee.backends import cache
from fusee.backends.c import compiler as c_compiler
from fusee.backends.triton import assembler, compiler
from fusee.ir.dtypes import F32
from fusee.ir.targets.gpu import ABSENT_CARD, Card
from fusee.runtime import devices, matmul

SHARED_KIB = {75: 64, 86: 99, 89: 99, 90: 227, 120: 99}  # that one block may have, by capability


def centred_symmetric(x):
    y = x + x.T
    return y - y.mean(0)


def centred_rows(x, y):
    z = x + y.T
    return z - z.mean(1, keepdims=True)


CROWDED = [
    (centred_symmetric, [(512, 512)], np.float64),
    (centred_symmetric, [(2048, 2048)], np.float32),
    (centred_rows, [(4, 16384), (16384, 4)], np.float64),
    (lambda x: np.cumsum(x + x.T, 0), [(700, 700)], np.complex128),
]


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_kernels_fit_each_cards_shared_memory(monkeypatch, capability):
    card, needs = Card(capability, SHARED_KIB[capability] << 10, 12), []
    monkeypatch.setattr(devices, "card", lambda device: card)
    for function, shapes, dtype in CROWDED:
        lowered = fusee.jit(function, backend="triton").lower(*(np.zeros(shape, dtype) for shape in shapes))
        lowered.compile()
        needs += [compiler.build_cubin(k, card, False).shared_bytes for k in lowered._program.code.triton.values()]
    assert 0 < max(needs) <= card.shared_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("kib", [64, 8])
def test_blocks_that_were_cut_to_fit_give_the_right_answer(monkeypatch, kib):
    real = devices.card("cuda:0")
    monkeypatch.setattr(devices, "card", lambda device: Card(real.capability, kib << 10, real.cuda_major))
    for function, shapes, dtype in CROWDED:
        args = [sample(*shape, dtype=dtype) for shape in shapes]
        assert_same(fusee.jit(function, backend="triton")(*args), function(*args), atol=1e-5)


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_a_cuda_12_driver_gets_code_from_cuda_12(capability):
    (kernel,) = fusee.jit(lambda x: x + 1, backend="triton").lower(sample(9))._program.code.triton.values()
    code = compiler.build_cubin(kernel, Card(capability, 1 << 16, 12), False).code
    has_old_header = code[8] == 7  # the ELF ABI version: CUDA 13 writes 8, and so does CUDA 12 from capability 100
    assert (has_old_header or b"release 12." in code) and b"release 13." not in code


def test_a_driver_too_old_for_any_assembler_is_named():
    with pytest.raises(fusee.CompilerError, match="CUDA 11 driver"):
        assembler.assembler_for(Card(80, 1 << 16, 11))


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return str(path)


def test_another_assembler_compiles_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path / "cache"))
    (kernel,) = fusee.jit(lambda x: x - 77, backend="triton").lower(sample(9))._program.code.triton.values()
    real = assembler.assembler_for(ABSENT_CARD)
    for patch in (1, 2):
        version = f'[ "$1" = --version ] && echo V12.{real.version[1]}.{patch} && exit'
        ptxas = script(tmp_path / f"ptxas{patch}", f'{version}\nexec {shlex.quote(real.path)} "$@"')
        monkeypatch.setenv("TRITON_PTXAS_PATH", ptxas)
        compiler.build_cubin(kernel, ABSENT_CARD, False)
    assert len(list(cache.folder().glob("*.cubin"))) == 2


@pytest.mark.parametrize("interpret", ["0", "1"])
def test_triton_needs_no_home_and_no_particular_mode(tmp_path, interpret):
    program = """
import numpy as np, triton.language, fusee
fusee.jit(lambda x: x - x.sum(1, keepdims=True), backend="triton").lower(np.ones((9, 50))).compile()
assert fusee.jit(lambda x: x.sum(), backend="triton-interpreter")(np.ones(9)) == 9
"""
    (tmp_path / "home").mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    environment |= {"HOME": str(tmp_path / "home"), "FUSEE_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", program], env=environment | {"TRITON_INTERPRET": interpret}, check=True)
    assert list((tmp_path / "cache").glob("*.cubin")) and not list((tmp_path / "home").glob(".triton"))


@pytest.mark.parametrize("launcher", ["launch", "nice -n 1"])
def test_cc_may_start_with_a_launcher(tmp_path, monkeypatch, launcher):
    launcher = script(tmp_path / launcher, 'exec "$@"') if launcher == "launch" else launcher
    monkeypatch.setenv("CC", f"{launcher} {shlex.join(c_compiler.command())} -O1")
    check(fusee.jit, lambda x: x * 3 + 1, sample(5))
    assert c_compiler.with_flags(["-O2"])[-2:] == ["-O2", "-O1"]


@pytest.mark.parametrize(("name", "real"), [("clang", "gcc"), ("gcc", "clang"), ("ccache", "clang")])
def test_a_compiler_is_known_by_its_macros_and_not_its_name(tmp_path, monkeypatch, name, real):
    if not shutil.which(real):
        pytest.skip(f"needs {real}")
    log = tmp_path / "log"
    monkeypatch.setenv("CC", script(tmp_path / name, f'echo "$@" >> {shlex.quote(str(log))}\nexec {real} "$@"'))
    check(fusee.jit, lambda x: x * 3 + 1, sample(5))
    assert ("-fno-tree-sink" in log.read_text()) == (real == "gcc")


@pytest.mark.skipif(not shutil.which("clang") or platform.machine() != "x86_64", reason="needs clang for x86-64")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_clang_vectorises_powers_and_keeps_libm_off_the_path_of_remainders(dtype):
    flags = [flag.replace("native", "x86-64-v3") for flag in c_compiler.flags_for(False, True)]

    def optimised(function):
        source = fusee.jit(function).lower(sample(4096, dtype=dtype), sample(4096, dtype=dtype)).source
        words = ["clang", *flags, f"-I{c_compiler.INCLUDE}", "-S", "-emit-llvm", "-o", "-", "-x", "c", "-"]
        module = subprocess.run(words, input=source, text=True, capture_output=True, check=True).stdout
        return module.partition("void @kernel0_tasks")[2].rpartition("void @kernel0_tasks")[2].partition("\n}")[0]

    for function in (np.power, np.logaddexp):
        body = optimised(function)
        assert "@llvm.fma.v" in body and "@llvm.fma.f" not in body.partition("@llvm.fma.v")[0]
    body = optimised(np.remainder)
    assert "fdiv" in body and "frem" not in body


def test_a_blas_with_plain_names_is_called_directly_up_to_the_range_of_an_int(monkeypatch):
    exported = {"cblas_sgemm": 1, "cblas_sgemv": 2, "MKL_Get_Max_Threads": 3, "MKL_Set_Num_Threads": 4}
    monkeypatch.setattr(matmul, "_in_numpy", lambda name: exported.get(name, 0))
    monkeypatch.setattr(sys, "platform", "linux")
    assert matmul.blas_functions(F32, 2**31 - 1) == [1, 2, 3, 4]
    assert matmul.blas_functions(F32, 2**31) is None
    exported |= {"cblas_sgemm_64": 5, "cblas_sgemv_64": 6}
    assert matmul.blas_functions(F32, 2**31) == [5, 6, 3, 4]
