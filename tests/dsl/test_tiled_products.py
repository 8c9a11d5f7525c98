"""Matrix products in kernels: their operands, what follows them, attention and convolution."""

import functools
import platform
import re
import shlex

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import fusee
from fusee import modes
from fusee.backends.c import compiler
from fusee.ir.targets import Tuning
from fusee.ir.targets.cpu import Cpu
from fusee.ir.targets.gpu import Card, Gpu
from fusee.runtime import devices

# So that products small enough for a test take the ways of large ones.
LOW = {"least_tiled_work": 1, "least_fused_work": 1, "least_streamed_work": 1, "least_nested_size": 1}
EAGER_TO_FUSE = Tuning(Cpu(**LOW), Gpu(**LOW))
EAGER_TO_SPLIT = Tuning(Cpu(**LOW), Gpu(**LOW, least_presplit_work=1, fewest_presplit_uses=1))


@pytest.fixture(autouse=True)
def small_products_fuse():
    with modes.changed(tuning=EAGER_TO_FUSE):
        yield


@pytest.fixture(params=["c", "triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
def compiled(request):
    return functools.partial(fusee.jit, backend=request.param)


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_accurate(jit, function, *args, plain=None):
    """Within a few roundings of the largest exact result, and with NumPy's infinities and NaNs."""
    plain = plain or function
    wide = [x.astype(np.float64) if x.dtype.kind in "fV" else x for x in args]
    with np.errstate(all="ignore"):
        results = zip(*(as_tuple(f(*given)) for f, given in [(jit(function), args), (plain, args), (plain, wide)]))
    for got, want, exact in results:
        got, finite = np.asarray(got), np.isfinite(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_array_equal(got[~finite], want[~finite])
        error, numpys = (np.abs(x[finite] - exact[finite]).max(initial=0) for x in (got, want))
        assert error <= 2 * numpys + 16 * ml_dtypes.finfo(want.dtype).eps * np.abs(exact[finite]).max(initial=0)


PRODUCTS = {
    "epilogue": lambda a, b: np.maximum(a @ b + b[0], 0),
    "transposed": lambda a, b: (a.T.copy().T @ b.T.copy().T, b.T @ b),
    "stack": lambda a, b: a[:66].reshape(2, 33, -1) @ np.stack([b, b[::-1]]),
    "few rows": lambda a, b: (a[:3] @ b, a[:5] @ a.T, a @ b[:, :3]),
    "gathered": lambda a, b: a[np.arange(50) * 7 % 67] @ b[:, np.arange(40) * 3],
    "int8 weights": lambda a, b: a @ (b * 9).astype(np.int8),
    "padded": lambda a, b: np.pad(a, ((1, 2), (0, 0))) @ np.concatenate([b[:, :9], b[:, :30]], 1),
    "turned afterwards": lambda a, b: (a[:66] @ b).reshape(6, 11, 3, 47).transpose(2, 0, 3, 1).copy(),
    "broadcast": lambda a, b: (np.broadcast_to(a[0], a.shape) @ b, a @ np.ones_like(b), np.zeros_like(a) @ b),
    "chain": lambda a, b: np.tanh(a @ b) @ b.T + a,
    "several results": lambda a, b: (h := a @ b, h * h),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_agrees_with_numpy(compiled, name):
    assert_accurate(compiled, PRODUCTS[name], *normal((67, 150), (150, 141)))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_dtypes(compiled, dtype):
    a, b = normal((67, 150), (150, 141), dtype=dtype)
    assert_accurate(compiled, lambda a, b, c: (a @ b + b[0], c @ b), a, b, a.astype(np.float32))


def test_long_sums_with_few_results_are_cut(compiled):
    assert_accurate(compiled, lambda a, b: a.T @ b + 1, *normal((8192, 20), (8192, 24)))


def test_what_follows_a_product_joins_its_kernel(lower):
    stats = lower(PRODUCTS["epilogue"], *normal((512, 100), (100, 512))).stats
    assert (stats.kernels, stats.library_calls, stats.temp_bytes) == (1, 0, 0)


def test_an_epilogue_joins_though_its_other_operands_are_computed_later(lower):
    stats = lower(lambda a, b: (a @ b - b[0]) / np.exp(np.sin(b[1])), *normal((512, 100), (100, 512))).stats
    assert stats.kernels == 2 and stats.temp_bytes <= 512 * 4


@pytest.mark.parametrize("between", [lambda h: h[:, 8:], lambda h: h * np.tanh(h)], ids=["a slice", "an activation"])
def test_halves_between_two_products_are_stored_as_halves(lower, between):
    def f(x, up, down):
        hidden = between(x @ up)
        return hidden @ down[: hidden.shape[1]]

    lowered = lower(f, *normal((8192, 256), (256, 512), (512, 256), dtype=np.float16))
    assert (lowered.stats.kernels, lowered.stats.temp_bytes) == (2, 8192 * 512 * 2)
    *_, last_kernel = lowered.source.split(" kernel1: ")
    assert not re.search(r"(libdevice\.|fz_)tanh", last_kernel)


def test_each_of_two_products_takes_its_own_share_of_what_follows(compiled):
    def gated(x, gate, up):
        return np.tanh(x @ gate) * (x @ up) + x[:, :1]

    args = normal((140, 100), (100, 150), (100, 150))
    assert_accurate(compiled, gated, *args)
    first, second = fusee.jit(gated, backend="triton").lower(*args).source.split(" kernel1: ")
    assert "libdevice.tanh" in first and "libdevice.tanh" not in second
    assert second.rindex("tl.dot") < second.index("tl.load(buffer")


@pytest.mark.parametrize(("capability", "is_native"), [(75, False), (86, True)])
def test_bfloat16_is_rounded_by_the_cards_that_can(monkeypatch, capability, is_native):
    monkeypatch.setattr(devices, "card", lambda _: Card(capability, 64 << 10, 13))
    lowered = fusee.jit(lambda x: x * x + x, backend="triton").lower(*normal(999, dtype=ml_dtypes.bfloat16))
    assert ("cvt.rn.bf16x2" in lowered.source) == is_native
    assert callable(lowered.compile())


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int8])
def test_narrow_weights_are_not_widened_in_memory(lower, dtype):
    x, w, scale = normal((8, 200), (200, 3000), (3000,))
    for function in (lambda x, w, scale: x @ w, lambda x, w, scale: x @ (w * scale)):
        stats = lower(function, x, w.astype(dtype), scale).stats
        assert (stats.library_calls, stats.temp_bytes) == (0, 0)


EXTREMES = [3.4028235e38, -1.1754942e-38, 1e-45, 3.3e-36, 1e30, 0.1]


@pytest.mark.parametrize("tuning", [EAGER_TO_FUSE, EAGER_TO_SPLIT], ids=["split in the kernel", "split before"])
@pytest.mark.parametrize("extreme", EXTREMES)
def test_a_permutation_is_exact(compiled, tuning, extreme):
    (x,) = normal((70, 70))
    x[::9, 5], permutation = extreme, np.eye(70, dtype=np.float32)[np.arange(70) * 3 % 70]
    with modes.changed(tuning=tuning):
        left, right = compiled(lambda p, x: (p @ x, x @ p))(permutation, x)
    np.testing.assert_array_equal(left, permutation @ x)
    np.testing.assert_array_equal(right, x @ permutation)


@pytest.mark.parametrize("tuning", [EAGER_TO_FUSE, EAGER_TO_SPLIT], ids=["split in the kernel", "split before"])
def test_infinities_and_nans_are_the_librarys(compiled, tuning):
    a, b = normal((70, 40), (40, 50))
    a[1, 2], a[3, 4], a[3, 5], b[7, 8], b[2, 9] = np.inf, np.inf, -np.inf, np.nan, 0
    with modes.changed(tuning=tuning):
        assert_accurate(compiled, lambda a, b: a @ b, a, b)


def softmax(s):
    e = np.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def log_sum_exp(s):
    top = s.max(-1, keepdims=True)
    return top + np.log(np.exp(s - top).sum(-1, keepdims=True))


def causal(s):
    return np.where(np.arange(s.shape[-2])[:, None] >= np.arange(s.shape[-1]), s, -np.inf)


def shared_heads(q, k, v, bias):
    weights = softmax(np.einsum("hgqd,hkd->hgqk", q.reshape(2, 2, *q.shape[1:]), k[:2]))
    return np.einsum("hgqk,hkd->hgqd", weights, v[:2])


def guarded(q, k, v, bias):
    s = np.where(kept := bias[:, :1] > bias[0], q @ k.mT, -np.inf)
    return np.where(kept, np.exp(s - s.max(-1, keepdims=True)), 0) @ v


def divided_last(q, k, v, bias):
    e = np.exp((s := q @ k.mT) - s.max(-1, keepdims=True))
    return e @ v / e.sum(-1, keepdims=True)


ATTENTIONS = {
    "plain": lambda q, k, v, bias: softmax(q @ k.mT / 4) @ v,
    "causal": lambda q, k, v, bias: softmax(causal(q @ k.mT)) @ v,
    "bias": lambda q, k, v, bias: softmax(q @ k.mT + bias) @ v,
    "masked rows": lambda q, k, v, bias: softmax(np.where(bias[:, :1] > bias[0], q @ k.mT, -np.inf)) @ v,
    "dropout": lambda q, k, v, bias: np.where(bias > -1, softmax(q @ k.mT) / 0.8, 0) @ v,
    "log-sum-exp": lambda q, k, v, bias: np.exp((s := q @ k.mT) - log_sum_exp(s)) @ v,
    "einsum": lambda q, k, v, bias: np.einsum("hqk,hkd->qhd", softmax(np.einsum("hqd,hkd->hqk", q, k)), v),
    "broadcast keys": lambda q, k, v, bias: softmax(q @ k[:1].mT) @ v[:1],
    "broadcast queries": lambda q, k, v, bias: v.mT @ softmax(np.broadcast_to(q[:, :1], q.shape) @ k.mT).mT,
    "shared heads": shared_heads,
    "guarded": guarded,
    "sharp": lambda q, k, v, bias: softmax(q @ k.mT * 8) @ v,
    "divided last": divided_last,
    "transposed": lambda q, k, v, bias: v.mT @ softmax(q @ k.mT).mT,
    "no softmax": lambda q, k, v, bias: np.maximum(q @ k.mT, 0) @ v,
    "only totals": lambda q, k, v, bias: (log_sum_exp(q @ k.mT), (q @ k.mT).argmin(1) * 1.0, np.abs(q @ k.mT).sum()),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_agrees_with_numpy(compiled, name):
    assert_accurate(compiled, ATTENTIONS[name], *normal((4, 70, 12), (4, 150, 12), (4, 150, 20), (70, 150)))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_attention_in_other_dtypes(compiled, dtype):
    args = normal((2, 70, 12), (2, 150, 12), (2, 150, 20), (70, 150), dtype=dtype)
    assert_accurate(compiled, ATTENTIONS["bias"], *args)


@pytest.mark.parametrize("tuning", [EAGER_TO_FUSE, EAGER_TO_SPLIT], ids=["split in the kernel", "split before"])
def test_attention_with_infinite_operands(compiled, tuning):
    q, k, v = normal((70, 12), (90, 12), (90, 20))
    k[3, 0], v[5, 1] = -np.inf, np.inf
    with modes.changed(tuning=tuning):
        assert_accurate(compiled, lambda q, k, v: softmax(q @ k.T) @ v, q, k, v)


@pytest.mark.parametrize("fill", [-np.inf, -1e30, -3])
@pytest.mark.parametrize("special", [1, np.inf])
def test_blocks_that_a_mask_rules_out_still_count_where_they_would(compiled, fill, special):
    def f(q, k, v, position):
        return softmax(np.where(position[: len(q), None] < position, fill, q @ k.T)) @ v

    q, k, v = normal((140, 12), (400, 12), (400, 20))
    v[-1, 3] = special
    for position in (np.arange(400), np.arange(400)[::-1], np.r_[np.arange(140) - 200, np.arange(260)]):
        assert_accurate(compiled, f, q, k, v, position.copy())


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_an_infinite_value_whose_weight_vanishes_gives_a_nan(compiled, dtype):
    q, k, v = normal((70, 12), (700, 12), (700, 20), dtype=dtype)
    v[3, 1] = v[-1, 2] = np.inf
    rising = np.linspace(0, 112 if dtype == np.float32 else 32, 700).astype(dtype)
    assert_accurate(compiled, lambda q, k, v, rising: softmax(q @ k.T / 64 + rising) @ v, q, k, v, rising)


def assigned(s):
    s[..., np.triu(np.ones(s.shape[-2:], bool), 1)] = -np.inf
    return s


MASKS = {
    "added": lambda s: s / 4 + np.triu(np.full(s.shape[-2:], -np.inf, s.dtype), 1),
    "scaled": lambda s: s / 4 + (1 - np.tri(*s.shape[-2:], dtype=s.dtype)) * -1e4,
    "before the scale": lambda s: causal(s) / 4,
    "capped and padded": lambda s: MASKS["scaled"](np.where(np.arange(s.shape[-1]) % 9, 30 * np.tanh(s), -1e9)),
    "assigned": assigned,
}


@pytest.mark.parametrize("name", MASKS)
def test_any_spelling_of_a_mask_skips_blocks(name):
    def f(q, k, v):
        return softmax(MASKS[name](q @ k.mT)) @ v

    args = normal(*[(2, 512, 32)] * 3)
    assert "continue;" in fusee.jit(f).lower(*args).source
    assert "reach" in fusee.jit(f, backend="triton-interpreter").lower(*args).source


@pytest.mark.parametrize("name", MASKS)
def test_scores_that_overcome_a_mask_count(compiled, name):
    def f(q, k, v):
        return softmax(MASKS[name](q @ k.T)) @ v

    function = compiled(f)
    for operand, value in (0, 1), (1, np.nan), (1, 3e5), (0, 3e5):
        args = normal((70, 12), (400, 12), (400, 20))
        args[operand][-1, 3] = value
        assert_accurate(lambda _: function, f, *args)


POSITIONS = {
    "band": lambda i, j, at: (i - j >= 0) & (i - j < 50),
    "shifted": lambda i, j, at: ~(j > i + 130),
    "falling": lambda i, j, at: j < 200 - i,
    "either": lambda i, j, at: (j <= i) | (j + i >= 460),
    "given": lambda i, j, at: (at[: len(i), None] >= at) & (at % 7 != 1),
    "unsigned": lambda i, j, at: at.astype(np.uint16) < at[: len(i), None].astype(np.uint16) + 1,
}


def under(kept):
    def f(q, k, v, at):
        return softmax(np.where(kept(np.arange(len(q))[:, None], np.arange(len(k)), at), q @ k.T, -np.inf)) @ v

    return f


@pytest.mark.parametrize("name", POSITIONS)
def test_a_mask_of_positions_is_searched_without_looking_at_each_row(compiled, name):
    args = *normal((140, 12), (400, 12), (400, 20)), np.arange(400)
    assert_accurate(compiled, under(POSITIONS[name]), *args)
    source = fusee.jit(under(POSITIONS[name]), backend="triton").lower(*args).source
    assert re.search(r"reach\d+ = tl.full\(\[1, ", source)


def test_any_other_mask_is_searched_row_by_row(compiled):
    f = under(lambda i, j, at: abs(at[: len(i), None] - at) < 70)
    assert_accurate(compiled, f, *normal((140, 12), (400, 12), (400, 20)), np.arange(400))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_scores_are_scaled_with_no_division(dtype):
    def divides(scale):
        compiled = fusee.jit(lambda q, k: np.exp(scale(q @ k.T)) @ k, backend="triton")
        return re.search("div_rn|_divide", compiled.lower(*normal((512, 24), (512, 24), dtype=dtype)).source)

    assert not divides(lambda s: s / 24**0.5)
    assert divides(lambda s: np.floor(s / 3))


@pytest.mark.parametrize("sequel", [lambda s: softmax(np.where(s >= 1, s, -np.inf)), lambda s: np.exp(s) * np.floor(s)])
def test_scores_that_are_also_compared_or_floored_are_divided_exactly(compiled, sequel):
    q = np.eye(1, 12, dtype=np.float32).repeat(70, 0)
    assert_accurate(compiled, lambda q, k: sequel(q @ k.T / 41) @ q, q, q * 41)


def test_a_mask_adds_no_compiles_as_sizes_change():
    def programs(name):
        f = fusee.jit(ATTENTIONS[name], backend="triton")
        shapes = [(8, 300), (8, 600), (8, 1100), (8, 2500), (8, 9000)]
        return len({f.lower(*[np.empty((*shape, 16), "f4")] * 3, 0).source for shape in shapes})

    assert programs("causal") == programs("plain")


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_stores_no_scores(lower, name):
    *heads, bias = normal(*[(4, 1024, 32)] * 3, (1024, 1024))
    with modes.changed(tuning=Tuning()):
        lowered = lower(ATTENTIONS[name], *heads, bias)
    assert lowered.stats.library_calls == 0 and lowered.stats.temp_bytes < bias.nbytes / 3


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("name", [name for name in ATTENTIONS if name not in ("no softmax", "only totals")])
def test_attention_computes_each_score_once(name, dtype):
    args = normal(*[(4, 512, 32)] * 3, (512, 512), dtype=dtype)
    source = fusee.jit(ATTENTIONS[name]).lower(*args).source
    assert len(re.findall(r"^ +fz_multiply", source, re.MULTILINE)) == 2


@pytest.mark.parametrize("sequel", [lambda s: s / 1000, lambda s: s * 8000])
def test_scores_overflow_as_halves_do(compiled, sequel):
    q, k, v = normal((70, 12), (90, 12), (90, 20), dtype=np.float16)
    q[3] = k[5] = 100
    assert_accurate(compiled, lambda q, k, v: softmax(sequel(q @ k.T)) @ v, q, k, v)


def test_large_scores_in_halves_give_finite_weights(compiled):
    q, k, v = normal((70, 12), (90, 12), (90, 20), dtype=np.float16)
    assert_accurate(compiled, lambda q, k, v: softmax(q @ k.T) @ v, q * 50, k * 50, v)


def test_the_bits_of_attention_do_not_depend_on_earlier_calls():
    def f(q, k, v):
        return softmax(q @ k.T) @ v

    general, args = fusee.jit(f), normal((310, 32), (420, 32), (420, 32))
    general(*normal((300, 32), (400, 32), (400, 32)))
    assert general(*args).tobytes() == fusee.jit(f)(*args).tobytes()


def test_a_softmax_of_scores_that_are_stored_before_an_operand_changes(compiled):
    def in_place(q, k):
        scores = q.astype(np.float16).astype(np.float32) @ k.T
        q *= 0.5
        return softmax(scores.T) @ q

    q, k = normal((64, 12), (130, 12))
    np.testing.assert_allclose(compiled(in_place)(q.copy(), k), in_place(q.copy(), k), atol=1e-5)


def test_a_product_with_many_totals_is_stored(lower):
    stats = lower(lambda q: [(q @ q.T > n).sum(1) for n in range(20)], *normal((512, 16))).stats
    assert stats.temp_bytes >= 512 * 512 * 4


def attention_gradients(name):
    return fusee.grad(lambda *args: np.sin(ATTENTIONS[name](*args)).sum(), argnums=(0, 1, 2))


@pytest.mark.parametrize("name", ["plain", "causal", "shared heads"])
def test_the_gradient_of_attention(compiled, name):
    function, args = attention_gradients(name), normal((4, 70, 6), (4, 90, 6), (4, 90, 6), ())
    assert_accurate(compiled, function, *args, plain=fusee.jit(function, backend="numpy"))


@pytest.mark.parametrize("name", ["plain", "causal", "shared heads"])
def test_the_gradient_of_attention_stores_no_scores(lower, name):
    with modes.changed(tuning=Tuning()):
        stats = lower(attention_gradients(name), *normal(*[(4, 2048, 16)] * 3, ())).stats
    assert stats.temp_bytes < 2048 * 2048


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_gradient_of_attention_divides_no_score_or_weight_exactly(dtype):
    function = fusee.grad(lambda q, k, v: (softmax(causal(q @ k.mT / 3)) @ v).sum(), argnums=(0, 1, 2))
    source = fusee.jit(function, backend="triton").lower(*normal(*[(4, 512, 16)] * 3, dtype=dtype)).source
    assert re.search(r"= v\d+ / v\d+", source) and "packed_divide" not in source


def test_scores_over_a_temperature_agree_with_their_maximum_in_every_kernel(compiled):
    function = fusee.grad(lambda q, k, v, warmth: np.sin(softmax(q @ k.mT / warmth) @ v).sum(), argnums=(0, 1))
    args = *normal((2, 70, 6), (2, 90, 6), (2, 90, 6)), np.full((1, 1), 0.7, np.float32)
    assert_accurate(compiled, function, *args, plain=fusee.jit(function, backend="numpy"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's levels")
@pytest.mark.parametrize("level", ["x86-64", "x86-64-v3"])
def test_narrower_vectors(monkeypatch, level):
    monkeypatch.setenv("CC", f"{shlex.join(compiler.command())} -march={level}")
    args = normal((2, 70, 12), (2, 150, 12), (2, 150, 20), (70, 150))
    assert_accurate(fusee.jit, lambda q, k, v, bias: (softmax(q @ k.mT) @ v, bias @ v + 1, bias[:3] @ k), *args)


@pytest.mark.parametrize("capability", [75, 80, 86, 89, 90, 120])
def test_products_compile_for_other_cards(monkeypatch, capability):
    shared_bytes = {75: 64, 80: 163, 90: 227}.get(capability, 99) << 10
    monkeypatch.setattr(devices, "card", lambda _: Card(capability, shared_bytes, 13))

    def f(q, halves):
        return softmax(causal(q @ q.mT)) @ q, halves @ halves.mT, np.dot(*[halves[0].astype(ml_dtypes.bfloat16)] * 2)

    q, halves = normal((2, 256, 32), (40, 256, 256))
    lowered = fusee.jit(f, backend="triton").lower(q, halves.astype(np.float16))
    assert ("* 65536.0" in lowered.source) == (capability in (80, 90))
    assert callable(lowered.compile())


def shifts(x, stride=1):
    side = x.shape[1] - 2
    return [x[:, a : a + side : stride, b : b + side : stride] for a in range(3) for b in range(3)]


CONVOLUTIONS = {
    "windows": lambda x, w: np.einsum("nhwcab,abco->nhwo", sliding_window_view(x, (3, 3), (1, 2)), w),
    "tensordot": lambda x, w: np.tensordot(sliding_window_view(x, (3, 3), (1, 2)), w, ([4, 5, 3], [0, 1, 2])),
    "patches": lambda x, w: np.concatenate(shifts(x), -1) @ w.reshape(-1, w.shape[-1]),
    "stacked": lambda x, w: np.stack(shifts(x, 2), -2).reshape(-1, w[..., 0].size) @ w.reshape(-1, w.shape[-1]),
    "shifts": lambda x, w: sum(part @ w[n // 3, n % 3] for n, part in enumerate(shifts(x))),
    "channels first": lambda x, w: np.einsum(
        "nchwab,abco->nohw", sliding_window_view(x.transpose(0, 3, 1, 2).copy(), (3, 3), (2, 3)), w
    ),
    "padded": lambda x, w: CONVOLUTIONS["patches"](np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), w),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_agrees_with_numpy(compiled, name):
    assert_accurate(compiled, CONVOLUTIONS[name], *normal((2, 19, 19, 32), (3, 3, 32, 24)))


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_stores_no_patches(lower, name):
    x, w = normal((8, 64, 64, 32), (3, 3, 32, 32))
    with modes.changed(tuning=Tuning()):
        stats = lower(CONVOLUTIONS[name], x, w).stats
    assert stats.library_calls == 0 and stats.temp_bytes < 2 * x.nbytes


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["shifts", "patches", "windows"])
def test_a_convolution_of_halves_is_one_product(compiled, name, dtype):
    if name == "windows" and dtype != np.float16:
        pytest.skip("NumPy's einsum doesn't take bfloat16")
    args = normal((2, 19, 19, 32), (3, 3, 32, 24), dtype=dtype)
    assert_accurate(compiled, CONVOLUTIONS[name], *args)
    assert compiled(CONVOLUTIONS[name]).lower(*args).explain().count("with matrix products") == 1


@pytest.mark.parametrize("terms", [(2049, -2048, 0), (7e4, -6e4, 0)], ids=str)
def test_the_users_own_rounding_of_each_shift_is_kept(compiled, terms):
    x, w = np.eye(1, 32, dtype=np.float32).repeat(62, 0), np.ones((3, 32, 24), np.float32)
    w *= np.float32(terms)[:, None, None]

    def f(x, w):
        return sum((x[n : n + 60] @ w[n]).astype(np.float16) for n in range(3))

    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(compiled(f)(x, w), f(x, w))


def convolution_gradients(name):
    return fusee.grad(lambda x, w: np.sin(CONVOLUTIONS[name](x, w)).sum(), argnums=(0, 1))


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_the_gradient_of_convolution(compiled, name):
    function, args = convolution_gradients(name), normal((2, 9, 9, 18), (3, 3, 18, 20))
    assert_accurate(compiled, function, *args, plain=fusee.jit(function, backend="numpy"))


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_the_gradient_of_convolution_stores_no_patches(lower, name):
    x, w = normal((8, 64, 64, 32), (3, 3, 32, 32))
    with modes.changed(tuning=Tuning()):
        assert lower(convolution_gradients(name), x, w).stats.temp_bytes < 5 * x.nbytes
