"""Programs as people write them for Numba or plain NumPy: with loops and branches.

PROGRAMS maps a name to make(rng, scale), which returns (function, args). Plain Python finishes scale 1 in under a
second and gives the right answer. Scale 10 is for timing: Numba takes 5 to 150 ms. Several functions write into their
arguments, so copy those before each run, and compare them afterwards.
"""

import math
import types

import numpy as np

PROGRAMS = {}


def program(fn, programs=PROGRAMS):
    def register(inputs):
        programs[fn.__name__] = lambda rng, scale: (fn, inputs(rng, scale))
        return inputs

    return register


def to_numba(fn):
    """numba.njit of the function and of every helper that it calls."""
    import numba

    names = dict(fn.__globals__)
    for name in fn.__code__.co_names:
        if isinstance(names.get(name), types.FunctionType):
            names[name] = to_numba(names[name])
    return numba.njit(types.FunctionType(fn.__code__, names, fn.__name__))


def side(n, scale):
    """The side of a square whose area grows with scale."""
    return math.ceil(n * math.sqrt(scale))


def garch_loglike(returns, omega, alpha, beta):
    """One long scalar recurrence."""
    var = omega / (1.0 - alpha - beta)
    total = 0.0
    for r in returns:
        total -= 0.5 * (math.log(2.0 * math.pi * var) + r * r / var)
        var = omega + alpha * r * r + beta * var
    return total


@program(garch_loglike)
def _(rng, scale):
    return 0.01 * rng.standard_normal(100_000 * scale), 2e-6, 0.08, 0.9


def smooth_features(indptr, columns, weights, features, rounds):
    """A CSR matrix times a dense block, repeated: loop bounds read from an array, and no branch."""
    for _ in range(rounds):
        mixed = np.zeros_like(features)
        for row in range(len(indptr) - 1):
            for entry in range(indptr[row], indptr[row + 1]):
                for k in range(features.shape[1]):
                    mixed[row, k] += weights[entry] * features[columns[entry], k]
        features = 0.5 * (features + mixed)
    return features


@program(smooth_features)
def _(rng, scale):
    n = 2000 * scale
    indptr, columns = random_graph(rng, n, 6)
    return indptr, columns, rng.random(len(columns)) / 3, rng.standard_normal((n, 4)), 5


def edit_distance(a, b):
    """A table filled with the builtin min and a conditional expression."""
    table = np.zeros((len(a) + 1, len(b) + 1), dtype=np.int32)
    table[:, 0] = np.arange(len(a) + 1)
    table[0, :] = np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            swap = 0 if a[i - 1] == b[j - 1] else 1
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, table[i - 1, j - 1] + swap)
    return table[-1, -1]


@program(edit_distance)
def _(rng, scale):
    n = side(400, scale)
    return rng.integers(0, 4, n, dtype=np.uint8), rng.integers(0, 4, n + 17, dtype=np.uint8)


def nearest_image(d, box):
    if d > 0.5 * box:
        return d - box
    if d < -0.5 * box:
        return d + box
    return d


def morse_forces(pos, box, cutoff):
    """A triangular pair loop, continue, a helper with early returns, and writes to two rows."""
    n = pos.shape[0]
    force = np.zeros((n, 3))
    energy = 0.0
    for i in range(n - 1):
        for j in range(i + 1, n):
            dx = nearest_image(pos[i, 0] - pos[j, 0], box)
            dy = nearest_image(pos[i, 1] - pos[j, 1], box)
            dz = nearest_image(pos[i, 2] - pos[j, 2], box)
            r2 = dx * dx + dy * dy + dz * dz
            if r2 > cutoff**2:
                continue
            r = math.sqrt(r2)
            e = math.exp(1.0 - r)
            energy += e * e - 2.0 * e
            f = 2.0 * (e * e - e) / r
            force[i, 0] += f * dx
            force[i, 1] += f * dy
            force[i, 2] += f * dz
            force[j, 0] -= f * dx
            force[j, 1] -= f * dy
            force[j, 2] -= f * dz
    return force, energy


@program(morse_forces)
def _(rng, scale):
    return 10.0 * rng.random((side(400, scale), 3)), 10.0, 3.0


def sor_until_converged(phi, source, fixed, omega, tol, max_sweeps):
    """An in-place sweep inside a while on the residual."""
    ny, nx = phi.shape
    sweeps = 0
    worst = np.inf
    while worst > tol and sweeps < max_sweeps:
        worst = 0.0
        for j in range(1, ny - 1):
            for i in range(1, nx - 1):
                if fixed[j, i]:
                    continue
                around = phi[j - 1, i] + phi[j + 1, i] + phi[j, i - 1] + phi[j, i + 1]
                change = omega * (0.25 * (around + source[j, i]) - phi[j, i])
                phi[j, i] += change
                worst = max(worst, abs(change))
        sweeps += 1
    return sweeps, worst


@program(sor_until_converged)
def _(rng, scale):
    shape = (side(36, scale),) * 2
    return np.zeros(shape), rng.standard_normal(shape), rng.random(shape) < 0.05, 1.6, 1e-5, 500


def normal_cdf(x):
    return 0.5 * math.erfc(-x / math.sqrt(2.0))


def call_value(strike, years, vol):
    spread = vol * math.sqrt(years)
    d = -math.log(strike) / spread + 0.5 * spread
    return normal_cdf(d) - strike * normal_cdf(d - spread)


def implied_vols(quotes, strikes, years):
    """A bisection for each element: while on data, nested helpers, zip, and a guard that raises."""
    vols = np.full(len(quotes), np.nan)
    for n, (quote, strike, t) in enumerate(zip(quotes, strikes, years)):
        if strike <= 0.0:
            raise ValueError("strikes must be positive")
        if math.isnan(quote) or quote <= max(1.0 - strike, 0.0):
            continue
        low, high = 1e-3, 4.0
        while high - low > 1e-8:
            mid = 0.5 * (low + high)
            if call_value(strike, t, mid) > quote:
                high = mid
            else:
                low = mid
        vols[n] = 0.5 * (low + high)
    return vols


@program(implied_vols)
def _(rng, scale):
    n = 1500 * scale
    quotes = rng.uniform(0.05, 0.3, n)
    quotes[::50] = np.nan
    return quotes, rng.uniform(0.8, 1.2, n), rng.uniform(0.2, 2.0, n)


def random_graph(rng, n, mean_degree):
    indptr = np.concatenate(([0], np.cumsum(rng.poisson(mean_degree, n))))
    return indptr, rng.integers(0, n, indptr[-1])


def root_of(parent, i):
    while parent[i] != i:
        parent[i] = parent[parent[i]]
        i = parent[i]
    return i


def join(parent, a, b):
    a, b = root_of(parent, a), root_of(parent, b)
    if a != b:
        parent[max(a, b)] = min(a, b)


def label_clusters(occupied):
    """Union-find: helpers that write into their argument, and an `and` that guards an index."""
    rows, cols = occupied.shape
    parent = np.arange(rows * cols)
    for r in range(rows):
        for c in range(cols):
            if not occupied[r, c]:
                continue
            if r + 1 < rows and occupied[r + 1, c]:
                join(parent, r * cols + c, (r + 1) * cols + c)
            if c + 1 < cols and occupied[r, c + 1]:
                join(parent, r * cols + c, r * cols + c + 1)
    labels = np.full((rows, cols), -1)
    for r in range(rows):
        for c in range(cols):
            if occupied[r, c]:
                labels[r, c] = root_of(parent, r * cols + c)
    return labels


@program(label_clusters)
def _(rng, scale):
    return (rng.random((side(150, scale),) * 2) < 0.59,)


def ising_sweeps(spins, beta, sweeps, seed):
    """Scalar draws from np.random, one of them behind an `or`. Numba's stream equals NumPy's for a given seed."""
    np.random.seed(seed)
    n = spins.shape[0]
    magnetisation = np.empty(sweeps)
    for sweep in range(sweeps):
        for i in range(n):
            for j in range(n):
                field = spins[i - 1, j] + spins[(i + 1) % n, j] + spins[i, j - 1] + spins[i, (j + 1) % n]
                cost = 2 * spins[i, j] * field
                if cost <= 0 or np.random.random() < math.exp(-beta * cost):
                    spins[i, j] = -spins[i, j]
        magnetisation[sweep] = spins.mean()
    return magnetisation


@program(ising_sweeps)
def _(rng, scale):
    return rng.choice([-1, 1], (side(48, scale),) * 2), 0.44, 15, 7


def despike(signal, half, limit):
    """Windows cut short at the edges, with NumPy reductions of each inside a scalar loop."""
    clean = signal.copy()
    replaced = 0
    for i in range(len(signal)):
        window = signal[max(i - half, 0) : min(i + half + 1, len(signal))]
        centre = np.median(window)
        if abs(signal[i] - centre) > limit * np.mean(np.abs(window - centre)):
            clean[i] = centre
            replaced += 1
    return clean, replaced


@program(despike)
def _(rng, scale):
    n = 2000 * scale
    return np.sin(0.01 * np.arange(n)) + 0.05 * rng.standard_t(2, n), 7, 3.0


def ring_road(density, ratio, steps):
    """A small grid (100 cells), whole-array updates, 20,000 steps at scale 10."""
    peak = np.empty(steps)
    flux = np.empty(len(density) + 1)
    for n in range(steps):
        sending = np.minimum(density, 0.5)
        taking = np.maximum(density, 0.5)
        supply, room = sending * (1 - sending), taking * (1 - taking)
        flux[1:-1] = np.minimum(supply[:-1], room[1:])
        flux[0] = flux[-1] = np.minimum(supply[-1], 0.8 * room[0])
        density -= ratio * (flux[1:] - flux[:-1])
        peak[n] = density.max()
    return peak


@program(ring_road)
def _(rng, scale):
    return rng.uniform(0.1, 0.7, 100), 0.5, 2000 * scale


def invade(u, v, growth, mixing):
    for j in range(1, u.shape[0] - 1):
        for i in range(1, u.shape[1] - 1):
            here = u[j, i]
            around = u[j - 1, i] + u[j + 1, i] + u[j, i - 1] + u[j, i + 1]
            v[j, i] = here + mixing * (around - 4.0 * here) + growth[j, i] * here * (1.0 - here)


def invasion_front(u, growth, mixing, steps):
    """A larger grid (121 x 121), explicit loops in a helper, swapped buffers, 10,000 steps at scale 10."""
    v = u.copy()
    cover = np.zeros(steps // 50)
    for n in range(steps):
        invade(u, v, growth, mixing)
        u, v = v, u
        if n % 50 == 49:
            cover[n // 50] = u.mean()
    return u, cover


@program(invasion_front)
def _(rng, scale):
    shape = (side(38, scale),) * 2
    return 0.01 * rng.random(shape), rng.uniform(0.0, 0.004, shape), 0.2, 100 * scale**2


def track_filter(readings, motion, sensor, drift, noise):
    """A Kalman filter: a long loop over tiny matrices."""
    mean = np.zeros(len(motion))
    cov = np.eye(len(motion))
    track = np.empty((len(readings), len(motion)))
    for t in range(len(readings)):
        mean = motion @ mean
        cov = motion @ cov @ motion.T + drift
        gain = cov @ sensor.T @ np.linalg.inv(sensor @ cov @ sensor.T + noise)
        mean = mean + gain @ (readings[t] - sensor @ mean)
        cov = cov - gain @ sensor @ cov
        track[t] = mean
    return track


@program(track_filter)
def _(rng, scale):
    readings = rng.standard_normal((1000 * scale, 2)).cumsum(axis=0)
    return readings, np.eye(4) + 0.1 * np.eye(4, k=2), np.eye(2, 4), 0.01 * np.eye(4), np.eye(2)


def screened(p, shift):
    q = (4.0 + shift) * p
    q[1:] -= p[:-1]
    q[:-1] -= p[1:]
    q[:, 1:] -= p[:, :-1]
    q[:, :-1] -= p[:, 1:]
    return q


def conjugate_gradient(b, shift, tol):
    """An input check that raises, and a whole-array iteration that returns once it has converged."""
    if not np.all(np.isfinite(b)):
        raise ValueError("the right-hand side has gaps")
    x = np.zeros_like(b)
    r = b.copy()
    p = r.copy()
    rr = np.sum(r * r)
    for iteration in range(1000):
        q = screened(p, shift)
        step = rr / np.sum(p * q)
        x += step * p
        r -= step * q
        rr, before = np.sum(r * r), rr
        if np.sqrt(rr) < tol:
            return x, iteration + 1
        p = r + rr / before * p
    raise RuntimeError("no convergence")


@program(conjugate_gradient)
def _(rng, scale):
    return rng.standard_normal((side(50, scale),) * 2), 0.05, 1e-8


def integrate_and_fire(current, dt, tau, threshold, dead_steps):
    """A state machine whose result is a list of a length that depends on data."""
    spikes = []
    v = 0.0
    resting = 0
    for t in range(len(current)):
        if resting > 0:
            resting -= 1
            continue
        v += dt * (current[t] - v) / tau
        if v >= threshold:
            spikes.append(t * dt)
            v = 0.0
            resting = dead_steps
    return np.array(spikes)


@program(integrate_and_fire)
def _(rng, scale):
    return 1.2 + rng.standard_normal(100_000 * scale), 0.1, 10.0, 1.0, 20


def clipped_background(pixels, sigmas):
    """A boolean-mask selection that shrinks until nothing more is rejected."""
    kept = pixels[np.isfinite(pixels)]
    while True:
        centre, spread = np.median(kept), kept.std()
        inside = kept[np.abs(kept - centre) < sigmas * spread]
        if inside.size == kept.size:
            return centre, spread, kept.size
        kept = inside


@program(clipped_background)
def _(rng, scale):
    pixels = 100.0 + rng.standard_t(3, 30_000 * scale)
    pixels[::97] = np.nan
    return pixels, 3.0


def station_anomalies(station, reading):
    """A group-by: np.unique, then a loop over its result with a mask for each group."""
    names = np.unique(station)
    medians = np.empty(len(names))
    anomaly = np.empty_like(reading)
    for k, name in enumerate(names):
        mine = station == name
        medians[k] = np.median(reading[mine])
        anomaly[mine] = reading[mine] - medians[k]
    return names, medians, anomaly


@program(station_anomalies)
def _(rng, scale):
    n = 20_000 * scale
    return rng.choice(rng.integers(1000, 9999, 40), n), rng.normal(12.0, 5.0, n)
