"""Fits TeaCache's polynomial so that it behaves outside the measured range too."""

import numpy
from numpy.polynomial import Polynomial
from scipy.optimize import nnls

from ..forecast.plan import Floats


def fit_polynomial(input_changes: Floats, output_changes: Floats) -> tuple[float, ...]:
    """The least-squares quartic among those that never fall and are never negative for x >= 0. Highest power first."""
    scale = max(float(input_changes.max()), 1e-6)
    x = Polynomial([0, 1 / scale])
    # Every cubic slope that stays non-negative is a positive mix of such terms.
    dips = [(x - centre) ** 2 for centre in numpy.linspace(0, 1.25, 26)]
    terms = [x**0, *(slope.integ() / scale for slope in [x**0, x, *dips, *(x * dip for dip in dips)])]
    shares, _ = nnls(numpy.stack([term(input_changes) for term in terms], 1), output_changes, maxiter=10000)
    fitted = sum((term * share for term, share in zip(terms, shares, strict=True)), Polynomial([0]))
    return tuple(float(f"{value:.9g}") for value in numpy.pad(fitted.coef, (0, 5 - len(fitted.coef)))[::-1])
