"""The `rng` that a compiled env draws from. Each number depends on the episode's stream and on a counter alone."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import types
from numba.extending import overload, register_jitable

from fastrl.envs.compiler.meaning.kinds import ndim, number_type
from fastrl.kernels import kernel
from fastrl.kernels.random import random_bits, random_uniform

NEXT_EPISODE = 1 << 32  # the counter at which a stream yields its successor


class Random:
    """Draws with the meanings of `numpy.random.Generator`.

    The result is a Python number, or an array of independent draws if there is a `size` or an argument is an array.
    """

    stream: int
    counter: int

    def random(self, size: Any = None) -> Any:
        """Draws from [0, 1)."""
        return self.uniform(0.0, 1.0, size)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        """Draws from [low, high)."""
        values, self.counter = _uniform(self.stream, self.counter, low, high, size)
        return values

    def integers(self, low: Any, high: Any = None, size: Any = None) -> Any:
        """Draws whole numbers from [low, high), or from [0, low) if there is no `high`."""
        if high is None:
            values, self.counter = _integers(self.stream, self.counter, 0, low, size)
        else:
            values, self.counter = _integers(self.stream, self.counter, low, high, size)
        return values

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        """Draws from the normal distribution with the mean `loc` and the standard deviation `scale`."""
        values, self.counter = _normal(self.stream, self.counter, loc, scale, size)
        return values

    def standard_normal(self, size: Any = None) -> Any:
        return self.normal(0.0, 1.0, size)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        """Draws from the exponential distribution with the mean `scale`."""
        values, self.counter = _exponential(self.stream, self.counter, scale, 0.0, size)
        return values

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        """Draws numbers whose logarithms are normal, with this mean and standard deviation."""
        values, self.counter = _lognormal(self.stream, self.counter, mean, sigma, size)
        return values

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
        """Draws from the gamma distribution, whose mean is `shape * scale`."""
        values, self.counter = _gamma(self.stream, self.counter, shape, scale, size)
        return values

    def beta(self, a: Any, b: Any, size: Any = None) -> Any:
        """Draws from the beta distribution on [0, 1], whose mean is `a / (a + b)`."""
        values, self.counter = _beta(self.stream, self.counter, a, b, size)
        return values

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        """Draws the number of successes in `n` trials, each with the probability `p`."""
        values, self.counter = _binomial(self.stream, self.counter, n, p, size)
        return values

    def geometric(self, p: Any, size: Any = None) -> Any:
        """Draws the number of trials up to and including the first success, which has the probability `p`."""
        values, self.counter = _geometric(self.stream, self.counter, p, 0.0, size)
        return values

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        """Draws counts from the Poisson distribution with the mean `lam`."""
        values, self.counter = _poisson(self.stream, self.counter, lam, 0.0, size)
        return values

    def choice(self, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
        """Draws from a sequence, or from `range(a)`, with the probabilities `p` or else equal ones."""
        if size is None:
            return _option(a, self._index(_count(a), p))
        options = _options(a)
        indices = np.empty(size, np.int64)
        self._fill_with_indices(indices.reshape(-1), len(options), replace, p)
        return options[indices]

    def shuffle(self, x: Any) -> None:
        """Puts the items of a list, or the rows of an array, in a random order."""
        for last in range(len(x) - 1, 0, -1):
            _swap(x, last, self.integers(last + 1))

    def permutation(self, x: Any) -> Any:
        """Returns a shuffled copy of a sequence, or of `range(x)`, as an array."""
        options = _options(x)
        self.shuffle(options)
        return options

    def _index(self, count: int, p: Any) -> int:
        if p is None:
            return self.integers(count)
        _check_probabilities(p, count)
        return _weighted_index(p, self.random())

    def _fill_with_indices(self, indices: Any, count: int, replace: bool, p: Any) -> None:
        if not replace and len(indices) > count:
            raise ValueError("rng.choice cannot draw more than there are, unless `replace` is true")
        if replace:
            for i in range(len(indices)):
                indices[i] = self._index(count, p)
        elif p is None:
            left = np.arange(count)
            for i in range(len(indices)):
                _swap(left, i, self.integers(i, count))
                indices[i] = left[i]
        else:
            _check_probabilities(p, count)
            weights = _options(p)
            for i in range(len(indices)):
                indices[i] = _weighted_index(weights, self.random() * weights.sum())
                weights[indices[i]] = 0


def _by_type(choose: Callable[[Any], Callable[..., Any]]) -> Callable[..., Any]:
    """Makes a function that calls `choose(n)`, for a first argument of `n` dimensions. A list has one."""

    def function(first: Any, *others: Any) -> Any:
        return choose(1 if isinstance(first, list | tuple) else np.ndim(first))(first, *others)

    @overload(function, strict=False)
    def _compiled(first: Any, *others: Any) -> Any:
        chosen = register_jitable(choose(ndim(first) or int(not number_type(first))))
        return lambda first, *others: chosen(first, *others)

    return function


def _swap_items(x: Any, i: int, j: int) -> None:
    x[i], x[j] = x[j], x[i]


def _swap_rows(x: Any, i: int, j: int) -> None:
    for index in np.ndindex(x.shape[1:]):
        x[i][index], x[j][index] = x[j][index], x[i][index]


_swap = _by_type(lambda axes: _swap_rows if axes > 1 else _swap_items)
_count = _by_type(lambda axes: (lambda a: len(a)) if axes else lambda a: a)
_options = _by_type(lambda axes: (lambda a: np.asarray(a).copy()) if axes else lambda a: np.arange(a))
_detached = _by_type(lambda axes: (lambda x: x.copy()) if axes else lambda x: x)
_option = _by_type(lambda axes: (lambda a, i: _detached(np.asarray(a)[i])) if axes else lambda a, i: np.int64(i))


@register_jitable
def _check_probabilities(p: Any, count: int) -> None:
    total = 0.0
    for probability in p:
        total += probability if probability >= 0 else math.nan
    if len(p) != count or not abs(total - 1) < 1e-4:
        raise ValueError("rng.choice needs a probability for each option. None is negative, and they add up to 1")


@register_jitable
def _weighted_index(weights: Any, left: float) -> int:
    """Returns the index at which the running sum of the weights passes `left`, or else the last that has a weight."""
    found = -1
    for index, weight in enumerate(weights):
        if weight > 0 and left >= 0:
            found, left = index, left - np.float64(weight)
    if found < 0:
        raise ValueError("rng.choice cannot draw more than have a probability, unless `replace` is true")
    return found


def _draws(given: Any, result: Any) -> Callable[[Any], Any]:
    """Extends a function `(stream, counter, a, b)` of two numbers to arrays, and to a last argument `size`."""

    def extend(function: Any) -> Any:
        draw = kernel(function)

        def one(stream: int, counter: int, a: Any, b: Any, size: None) -> Any:
            return draw(stream, counter, given(a), given(b))

        @register_jitable
        def spread(stream: int, counter: int, a: Any, b: Any, size: Any) -> Any:
            values = np.empty(size, result)
            firsts, seconds = np.broadcast_to(np.asarray(a), values.shape), np.broadcast_to(np.asarray(b), values.shape)
            for index in np.ndindex(values.shape):
                values[index], counter = draw(stream, counter, given(firsts[index]), given(seconds[index]))
            return values, counter

        def matched(stream: int, counter: int, a: Any, b: Any, size: None) -> Any:
            return spread(stream, counter, a, b, np.broadcast_shapes(np.asarray(a).shape, np.asarray(b).shape))

        def filled(stream: int, counter: int, a: Any, b: Any, size: Any) -> Any:
            values = np.empty(size, result)
            for index in np.ndindex(values.shape):
                values[index], counter = draw(stream, counter, given(a), given(b))
            return values, counter

        forms = {(False, False): one, (False, True): filled, (True, False): matched, (True, True): spread}

        def either(stream: int, counter: int, a: Any, b: Any, size: Any) -> Any:
            return forms[bool(np.ndim(a) or np.ndim(b)), size is not None](stream, counter, a, b, size)

        @overload(either, strict=False)
        def _compiled(stream: Any, counter: Any, a: Any, b: Any, size: Any) -> Any:
            return forms[any(ndim(x) or not number_type(x) for x in (a, b)), size != types.none]

        return either

    return extend


@kernel
def successor(stream: int) -> int:
    """Returns the stream of the episode that follows the one of `stream`."""
    return random_bits(stream, NEXT_EPISODE)


@_draws(np.float64, np.float64)
def _uniform(stream: int, counter: int, low: float, high: float) -> tuple[float, int]:
    return low + (high - low) * random_uniform(stream, counter), counter + 1


@_draws(np.int64, np.int64)
def _integers(stream: int, counter: int, low: int, high: int) -> tuple[int, int]:
    count = high - low
    if count <= 0:
        raise ValueError("rng.integers needs low < high")
    if count < 2**31:
        return low + int(random_uniform(stream, counter) * count), counter + 1
    return low + (random_bits(stream, counter) & (2**63 - 1)) % count, counter + 1


@_draws(np.float64, np.float64)
def _normal(stream: int, counter: int, loc: float, scale: float) -> tuple[float, int]:
    """Marsaglia's polar method."""
    if not scale >= 0:
        raise ValueError("rng.normal needs scale >= 0")
    while True:
        x, y = 2 * random_uniform(stream, counter) - 1, 2 * random_uniform(stream, counter + 1) - 1
        counter += 2
        square = x * x + y * y
        if 0 < square < 1:
            return loc + scale * x * math.sqrt(-2 * math.log(square) / square), counter


@_draws(np.float64, np.float64)
def _exponential(stream: int, counter: int, scale: float, _: float) -> tuple[float, int]:
    if not scale >= 0:
        raise ValueError("rng.exponential needs scale >= 0")
    return -scale * math.log(1 - random_uniform(stream, counter)), counter + 1


@_draws(np.float64, np.float64)
def _lognormal(stream: int, counter: int, mean: float, sigma: float) -> tuple[float, int]:
    if not sigma >= 0:
        raise ValueError("rng.lognormal needs sigma >= 0")
    logarithm, counter = _normal(stream, counter, mean, sigma, None)
    return math.exp(logarithm), counter


@kernel
def _gamma_factors(stream: int, counter: int, shape: float) -> tuple[float, float, int]:
    """Marsaglia and Tsang's method. Its draw is `value * exp(exponent)`, which may underflow for a small shape."""
    exponent = 0.0
    if shape < 1:
        exponent = math.log(1 - random_uniform(stream, counter)) / shape
        shape, counter = shape + 1, counter + 1
    d = shape - 1 / 3
    while True:
        x, counter = _normal(stream, counter, 0.0, 1.0, None)
        v, u = (1 + x / math.sqrt(9 * d)) ** 3, 1 - random_uniform(stream, counter)
        counter += 1
        if v > 0 and (u < 1 - 0.0331 * x**4 or math.log(u) < x * x / 2 + d * (1 - v + math.log(v))):
            return d * v, exponent, counter


@_draws(np.float64, np.float64)
def _gamma(stream: int, counter: int, shape: float, scale: float) -> tuple[float, int]:
    if not (0 <= shape < math.inf and scale >= 0):
        raise ValueError("rng.gamma needs a finite shape >= 0 and scale >= 0")
    if shape == 0:
        return 0.0, counter
    value, exponent, counter = _gamma_factors(stream, counter, shape)
    return scale * value * math.exp(exponent), counter


@_draws(np.float64, np.float64)
def _beta(stream: int, counter: int, a: float, b: float) -> tuple[float, int]:
    """The share of one gamma draw in the sum of two."""
    if not (0 < a < math.inf and 0 < b < math.inf):
        raise ValueError("rng.beta needs finite a > 0 and b > 0")
    x, x_exponent, counter = _gamma_factors(stream, counter, a)
    y, y_exponent, counter = _gamma_factors(stream, counter, b)
    return x / (x + y * math.exp(y_exponent - x_exponent)), counter


@_draws(np.float64, np.int64)
def _binomial(stream: int, counter: int, n: float, p: float) -> tuple[int, int]:
    """Counts the uniform numbers below `p` among `n`. Their median is a beta draw, which settles half of them."""
    if not (0 <= n <= 2**53 and n == math.floor(n) and 0 <= p <= 1):
        raise ValueError("rng.binomial needs a whole number n from 0 to 2**53, and 0 <= p <= 1")
    count, left = 0, int(n)
    while left > 32:
        rank = left // 2
        median, counter = _beta(stream, counter, rank, left + 1 - rank, None)
        if median < p:
            count, left, p = count + rank, left - rank, (p - median) / (1 - median)
        else:
            left, p = rank - 1, p / median
    for trial in range(left):
        count += random_uniform(stream, counter + trial) < p
    return count, counter + left


@_draws(np.float64, np.int64)
def _geometric(stream: int, counter: int, p: float, _: float) -> tuple[int, int]:
    if not 0 < p <= 1:
        raise ValueError("rng.geometric needs 0 < p <= 1")
    failures = math.log(1 - random_uniform(stream, counter)) / math.log1p(-p)
    return 1 + int(min(failures, 2.0**62)), counter + 1


@_draws(np.float64, np.int64)
def _poisson(stream: int, counter: int, mean: float, _: float) -> tuple[int, int]:
    """Inverts the distribution function for a small mean, and uses Hörmann's transformed rejection otherwise."""
    if not 0 <= mean < 1e18:
        raise ValueError("rng.poisson needs 0 <= lam < 1e18")
    if mean < 30:
        count, probability = 0, math.exp(-mean)
        left = random_uniform(stream, counter) - probability
        for term in range(1, 11):  # these take no branch, which the CPU would mostly guess wrongly
            count += left >= 0
            probability *= mean * (1 / term)
            left -= probability
        while left >= 0 and count < 200:  # rounding can leave a remainder that no term uses up
            count += 1
            probability *= mean / count
            left -= probability
        return count, counter + 1
    b = 0.931 + 2.53 * math.sqrt(mean)
    a = -0.059 + 0.02483 * b
    while True:
        u, v = random_uniform(stream, counter) - 0.5, random_uniform(stream, counter + 1)
        counter += 2
        margin = 0.5 - abs(u)
        if margin < 0.013 and v >= margin:
            continue
        count = math.floor((2 * a / margin + b) * u + mean + 0.43)
        if margin >= 0.07 and v <= 0.9277 - 3.6224 / (b - 2):
            return count, counter
        height = math.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b))
        if count >= 0 and height <= count * math.log(mean) - mean - math.lgamma(count + 1):
            return count, counter
