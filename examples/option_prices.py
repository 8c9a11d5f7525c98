"""Prices European calls by Monte Carlo, with their derivatives, and checks both against Black-Scholes."""

import math

import numpy as np

import fusee
from fusee import random

PATHS = 1_000_000
SPOT, VOLATILITY, RATE, YEARS = 100.0, 0.2, 0.03, 1.0


def price(spot, volatility, rate, strike, key):
    noise = random.normal(key, (PATHS,))
    final = spot * np.exp((rate - volatility**2 / 2) * YEARS + volatility * math.sqrt(YEARS) * noise)
    return np.exp(-rate * YEARS) * np.maximum(final - strike, 0).mean()


@fusee.jit
def monte_carlo(spot, volatility, rate, strikes, key):
    """A row for each strike: the price, and its derivatives by the spot, the volatility and the rate."""
    args, axes = (spot, volatility, rate, strikes, key), (None, None, None, 0, None)
    derivatives = fusee.vmap(fusee.grad(price, argnums=(0, 1, 2)), axes)(*args)
    return np.stack([fusee.vmap(price, axes)(*args), *derivatives], axis=1)


def black_scholes(spot, volatility, rate, strike):
    def below(x):
        return (1 + math.erf(x / math.sqrt(2))) / 2

    spread, discounted = volatility * math.sqrt(YEARS), strike * math.exp(-rate * YEARS)
    d = math.log(spot / discounted) / spread + spread / 2
    vega = spot * math.exp(-d * d / 2) * math.sqrt(YEARS / (2 * math.pi))
    return spot * below(d) - discounted * below(d - spread), below(d), vega, YEARS * discounted * below(d - spread)


def main():
    strikes = np.array([90.0, 100.0, 110.0, 120.0])
    simulated = monte_carlo(SPOT, VOLATILITY, RATE, strikes, random.key(0))
    exact = np.array([black_scholes(SPOT, VOLATILITY, RATE, strike) for strike in strikes])
    print("strike" + "".join(f"{name + ' (exact)':>20}" for name in ("price", "delta", "vega", "rho")))
    for strike, ours, theirs in zip(strikes, simulated, exact):
        print(f"{strike:6.0f}" + "".join(f"{f'{a:.3f} ({b:.3f})':>20}" for a, b in zip(ours, theirs)))
    np.testing.assert_allclose(simulated, exact, rtol=0.01)  # sampling error


if __name__ == "__main__":
    main()
