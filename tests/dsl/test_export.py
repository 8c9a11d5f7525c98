"""`export`: the files are built with the documented command, and called through their own header."""

import copy
import math
import os
import platform
import re
import runpy
import subprocess
from pathlib import Path

import cffi
import numpy as np
import pytest
from oracle import assert_same, sample

import fusee
from fusee.values import trees


class Built:
    def __init__(self, folder, function, *args, name="model", flags=()):
        fusee.export(function, *args, path=folder, name=name)
        command = ["cc", "-O2", *flags, "-shared", "-fPIC", "-Wl,-z,defs", f"{name}.c", "-lm", "-lpthread"]
        finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert (finished.returncode, finished.stderr) == (0, "")
        self.ffi, self.header = cffi.FFI(), (folder / f"{name}.h").read_text()
        self.ffi.cdef("\n".join(line for line in self.header.splitlines() if line.endswith(");")))
        self.library = self.ffi.dlopen(str(folder / "a.out"))
        self.run, self.error = getattr(self.library, name), getattr(self.library, f"{name}_error")

    def __call__(self, *values):
        """The message for the code that it returns."""
        given = (
            self.ffi.cast(kind, x.ctypes.data) if isinstance(x, np.ndarray) else np.asarray(x).item()
            for kind, x in zip(self.ffi.typeof(self.run).args, values, strict=True)
        )
        return self.ffi.string(self.error(self.run(*given))).decode()

    def check(self, function, *args, **tolerance):
        plain, ours = copy.deepcopy(args), trees.flatten(copy.deepcopy(args))[0]
        with fusee.disable_jit():
            wanted = trees.flatten(function(*plain))[0]
        results = [np.full_like(x, 77, order="C") for x in wanted]
        assert self(*ours, *results) == "success"
        for number, (got, want) in enumerate(zip(ours + results, trees.flatten(plain)[0] + wanted, strict=True)):
            assert_same(got, want, f"parameter {number}", **tolerance)


def test_the_example_builds_a_program_that_agrees_with_numpy(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/standalone/build.py", run_name="__main__")
    assert "agrees with NumPy.\nGiven NaN, it exits with 1 and says: the features must be" in capsys.readouterr().out


def test_loops_branches_constants_scalars_and_written_arguments(tmp_path):
    table = np.asfortranarray(sample(5, 7, seed=3))

    def f(state, rate, steps, small):
        u = fusee.fori_loop(0, steps, lambda i, u: u * rate + table * i, state["u"])
        u = fusee.while_loop(lambda u: np.abs(u).max() > 1, lambda u: u / 2, u)
        u = fusee.cond(state["u"].sum() > 0, lambda u: u + 1, lambda u: -u, u)
        state["counts"][1:] += small
        return u, fusee.scan(lambda total, row: (total + row, total), u[0], u)[1]

    state = {"u": sample(5, 7), "counts": sample(4, dtype="i1")}
    built = Built(tmp_path, f, state, 0.5, np.array(3), 1)
    assert (
        "(const float *state_u, int8_t *state_counts, double rate, const int64_t *steps, int64_t small" in built.header
    )
    built.check(f, state, 0.3, np.array(5), -7, rtol=0)
    built.check(f, state | {"u": -state["u"]}, 1.7, np.array(0), 2, rtol=0)
    results = [np.empty((5, 7), np.float32) for _ in range(2)]
    assert built(*state.values(), 0.5, np.array(3), 128, *results) == "argument small is out of bounds for int8"


def test_pythons_own_statements(tmp_path):
    def f(x, limit):
        total, taken = 0.0, 0
        for value in x:
            if value < 0:
                raise ValueError("negative")
            while value > 1:
                value /= 2
            if total + value > limit:
                break
            total, taken = total + value, taken + 1
        return total, taken

    x = np.arange(1.0, 200)
    built = Built(tmp_path, f, x, 5.0)
    built.check(f, x, 30.0, rtol=0)
    assert built(x - 9, 5.0, np.empty(()), np.empty((), int)) == "negative"


def test_float_arithmetic_on_scalar_arguments(tmp_path):
    def f(x, rate, SIZE_MAX, dx):
        return x * -rate + (0.5 * rate - abs(rate)) / SIZE_MAX + math.sqrt(rate) ** 3 * x + x / (rate * dx**2)

    x = sample(9)
    built = Built(tmp_path, f, x, 0.5, 2, np.float64(0.1))
    built.check(f, x, 1.7, 3, np.float64(-3), rtol=0)
    for rate, count in [(-1.0, 2), (-np.inf, 2), (1.0, 0), (np.inf, 0)]:
        assert "divides by zero, overflows or has no real result" in built(x, rate, count, 1.0, np.empty(9))


def narrow_step(x, dt):
    return x * (0.5 * dt) + np.exp(-dt * x), x.astype("f2") * dt, dt


def real_uses(x, a):
    return x**a, x * np.sqrt(a), x * np.float32(a), np.linspace(0, a, 4), x * (a // 2), x.astype("f2") * a, a / 2, a


def whole_uses(x, n):
    x[n] += 1
    looped = fusee.fori_loop(0, n, lambda _, y: y * 2, x)
    return x[n - 1], np.arange(6) == n, looped, fusee.random.uniform(fusee.random.key(n), (3,)), x * (n + 1), n


@pytest.mark.parametrize(
    ("function", "example", "value", "declared"),
    [
        (narrow_step, np.float32(0.5), np.float32(0.3), "float dt"),
        (real_uses, 2.0, 4.75, "double a"),
        (whole_uses, 1, 4, "int64_t n"),
        (whole_uses, np.int32(1), np.int32(3), "int32_t n"),
    ],
)
def test_other_uses_of_a_scalar_argument_move_into_the_kernels(tmp_path, function, example, value, declared):
    x = np.abs(sample(6))
    built = Built(tmp_path, function, x, example)
    assert f", {declared}," in built.header
    built.check(function, x, value)


def test_a_scalar_index_is_checked_and_a_branch_is_refused_at_its_line(tmp_path):
    def branches(x, i):
        if i > 0:
            return x[i]
        return x[:i]

    x, out = sample(5), np.empty((), np.float32)
    built = Built(tmp_path, lambda x, i: x[i], x, 1)
    assert built(x, -2, out) == "success" and out == x[-2] and "out of bounds" in built(x, 5, out)
    with pytest.raises(fusee.UnsupportedError, match="(?s)scalar argument i.*test_export.py"):
        fusee.export(branches, x, 1, path=tmp_path)


def test_a_shared_library_ends_its_threads_when_it_is_unloaded(tmp_path):
    fusee.export(np.sin, np.ones(1 << 20), path=tmp_path)
    (tmp_path / "host.c").write_text("""
        #include <dlfcn.h>
        #include <unistd.h>
        static double x[1 << 20], y[1 << 20];
        int main(void) {
            for (int round = 0; round < 10; round++) {
                void *library = dlopen("./model.so", RTLD_NOW);
                if (((int (*)(double *, double *))dlsym(library, "model"))(x, y)) return 1;
                usleep(round % 2 * 5000); /* the workers are spinning, or asleep */
                dlclose(library);
                usleep(5000);
            }
        }""")
    for command in ("cc -O2 -shared -fPIC model.c -o model.so -lm -lpthread", "cc host.c -o host -ldl", "./host"):
        subprocess.run(command.split(), cwd=tmp_path, check=True, env=os.environ | {"FUSEE_NUM_THREADS": "4"})


def test_results_that_are_views_arguments_or_constants_and_every_kind_of_dtype(tmp_path):
    def f(x, half, flags, z, empty, scale):
        y = x * scale
        return y.T, y, y, y[::-1, 1], x, x[1:, ::-2], x.T + 1, 2.5, np.arange(3), half * half, ~flags, z * z, empty + 1

    args = sample(3, 4), sample(5, dtype="f2"), sample(6, dtype="?"), sample(2, dtype="c8"), sample(0, 3), np.float32(3)
    Built(tmp_path, f, np.asfortranarray(args[0]), *args[1:]).check(f, *args)


def test_matmul_needs_no_blas_and_big_kernels_use_the_pool(tmp_path, monkeypatch):
    def f(a, b, stack, z):
        wide = a.astype(np.float64)
        return a @ b, b.T @ a.T, a @ b[:, 0], wide[0] @ wide.T, stack @ stack[0].mT, z @ z.T, a[:, :0] @ b[:0], a.sum(0)

    monkeypatch.setenv("FUSEE_NUM_THREADS", "3")
    args = sample(131, 300), sample(300, 70), sample(2, 3, 5, 9), sample(9, 4, dtype="c16")
    Built(tmp_path, f, *args).check(f, *args, atol=1e-30)


def test_no_multiply_and_add_are_contracted(tmp_path):
    x = np.random.default_rng(0).random((3, 1000), np.float32)
    Built(tmp_path, lambda x: x[0] * x[1] + x[2], x, flags=["-march=native"]).check(
        lambda x: x[0] * x[1] + x[2], x, rtol=0
    )


def test_failed_checks_are_codes_with_their_messages_as_typed(tmp_path):
    message = 'say "no" */ \\ %s {} {0} ??/\n#error é€7'

    def f(x, i):
        fusee.device_assert(x >= 0, message)

        def forever(y):
            fusee.device_assert(y < 100, "too large")
            return y + 1

        return fusee.while_loop(lambda y: y > 1, forever, x[i].sum())

    x, i, out = np.zeros(4), np.array([1, 2]), np.zeros(())
    built = Built(tmp_path, f, x, i, flags=["-trigraphs"])
    assert [built(x, i, out), built(x - 1, i + 9, out), built(x + 1, i, out)] == ["success", message, "too large"]
    assert re.fullmatch(r"index \.\.\. is out of bounds .* size 4", built(x, i + 2**40, out))
    assert built.ffi.string(built.error(-1)) == built.ffi.string(built.error(99)) == b"unknown error code"


def test_names_stay_text_and_only_two_symbols_are_external(tmp_path):
    def f(int, tree, out0):
        return int + sum(tree.values()) + out0  # */ ??/ \

    args = sample(3), {key: sample(3) for key in ["*/ x", "x\n", "é", "x);"]}, sample(3)
    Built(tmp_path, f, *args, name="relax").check(f, *args)  # the thread pool has a `relax` of its own
    subprocess.run(["cc", "-c", "relax.c"], cwd=tmp_path, check=True)
    symbols = subprocess.check_output(["nm", "-g", "--defined-only", "relax.o"], cwd=tmp_path, text=True)
    assert [line.split()[-1].lstrip("_") for line in symbols.splitlines()] == ["relax", "relax_error"]


def test_arguments_may_be_named_like_macros(tmp_path):
    def f(M_E, R_OK, WNOHANG):
        return M_E * R_OK + WNOHANG

    args = sample(3), sample(3), 2.0
    Built(tmp_path, f, *args).check(f, *args)
    (tmp_path / "user.c").write_text('#include <math.h>\n#include "model.h"\n')
    subprocess.run(["cc", "-fsyntax-only", "user.c"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("command", ["no-such-compiler", "false"])
def test_exporting_needs_no_working_compiler(tmp_path, monkeypatch, command):
    monkeypatch.setenv("CC", command)
    fusee.export(np.negative, sample(3), path=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.c", "model.h"]


@pytest.mark.parametrize(
    "name",
    [
        *["", "../up", "a b", "f(){}", "model\n", "é", "9", "int", "main", "free", "atexit", "fz_steps"],
        *["SIGINT", "WIFEXITED", "uint", "fd_set", "sched", "stdint"],  # macros, types and headers
    ],
)
def test_a_name_that_c_cannot_take_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match=re.escape(repr(name))):
        fusee.export(np.negative, sample(3), path=tmp_path / "out", name=name)
    assert not list(tmp_path.iterdir())


def rebinds(state, dt):
    state["u"] = state["u"] * dt


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda s, dt: np.linalg.inv(s["u"]), "np.linalg.inv"),
        (lambda s, dt: np.sort(s["u"]), "sort"),
        (lambda s, dt: s["u"][: int(dt * 8)], "scalar argument dt"),
        (lambda s, dt: fusee.device_assert(s["u"] > dt, f"below {dt}"), "scalar argument dt"),
        (lambda s, dt: fusee.debug_print("{}", s["u"]), "debug_print"),
        (lambda s, dt: s["u"] + 1 if dt > 0 else s["u"][1:], "scalar argument dt"),
        (lambda s, dt: fusee.device_assert(s["u"] > 0, "a\0b"), "NUL"),
        (rebinds, "rebinding 'u'"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(tmp_path, function, named):
    with pytest.raises(fusee.UnsupportedError, match=f"{named}.* can't be exported") as caught:
        fusee.export(function, {"u": sample(40, 40)}, 0.5, path=tmp_path)
    assert caught.value.line.file == __file__ and not list(tmp_path.iterdir())


def test_a_jitted_method_keeps_its_static_arguments(tmp_path):
    class Model:
        def __init__(self):
            self.weights = sample(3)

        @fusee.jit(static_argnames="n")
        def apply(self, x, n):
            return fusee.grad(lambda w: (w**n * x).sum())(self.weights)

    model, x, out = Model(), sample(3, seed=1), np.empty(3, np.float32)
    assert Built(tmp_path, model.apply, x, 2)(model.weights, x, out) == "success"
    assert_same(out, 2 * model.weights * x)


def test_shuffles_of_doubles_that_gcc_gets_wrong_on_avx512(tmp_path):
    def f(x):
        return x * x.mT, np.tril(x) + np.tril(x, -1).mT

    x, wide = sample(100, 4, 4, dtype=float), ["-mprefer-vector-width=512"] * (platform.machine() == "x86_64")
    Built(tmp_path, f, x, flags=["-march=native", "-fopenmp-simd", *wide]).check(f, x)
