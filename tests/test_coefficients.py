import random

import numpy
import pytest

from flux_steep.steep.teacache.coefficients import PRESETS, parse_coefficients

NUMBERS = (498.65, -283.78, 55.8, -3.82, 0.26)


@pytest.mark.parametrize(
    "text",
    [
        "498.65, -283.78, 55.8, -3.82, 0.26",
        "[498.65,-283.78,55.8,-3.82,0.26,]",
        "[ 4.9865e+02 -2.8378E+02  5.58e+01\n -3.82e+00  2.6e-01]",
        "498.65\r\n\u2212283.78\r\n55.8\r\n\u22123.82\r\n.26\r\n",
        "np.array([498.65, -283.78, 55.8, -3.82, 0.26], dtype=np.float32)",
        "coefficients = np.poly1d([498.65, -283.78, +55.8, -3.82, 0.26])",
        '"flux": [498.65, -283.78, 55.8, -3.82, 0.26],',
        "[np.float64(498.65), np.float64(-283.78), np.float64(55.8), np.float64(-3.82), np.float64(0.26)]",
        "\ufeff(498.65\uff0c\u2013283.78;\t55.8\u00a0-3.82 0.26)",
    ],
)
def test_pasted_forms_read_alike(text):
    assert parse_coefficients(text).coefficients == NUMBERS


@pytest.mark.parametrize(("text", "name"), [(" Krea ", "krea"), ("flux", "dev"), ("Flux_Kontext", "kontext")])
def test_preset_names(text, name):
    assert parse_coefficients(text).coefficients == PRESETS[name]


@pytest.mark.parametrize("text", ["auto", " AUTO\n", ""])
def test_auto(text):
    assert parse_coefficients(text) is None


@pytest.mark.parametrize(
    ("text", "quoted"),
    [
        ("1, NaN, 2", "NaN"),
        ("1 inf", "inf"),
        ("1e999", "1e999"),
        ("1.2.3 4", "1.2.3"),
        ("1 - 2", "-"),
        ("1_000", "1_000"),
        ("Wan2.1", "Wan2.1"),
        ("[]", "[]"),
        ("498,65 -283,78", "498,65"),
    ],
)
def test_errors_quote_the_bad_part(text, quoted):
    with pytest.raises(ValueError) as caught:
        parse_coefficients(text)
    assert f'"{quoted}"' in str(caught.value)


@pytest.mark.parametrize("text", ["1 " * 17, "1" * 10**6])
def test_oversized_lists_are_refused(text):
    with pytest.raises(ValueError, match="over the limit"):
        parse_coefficients(text)


def test_printed_polynomials_read_back():
    rng = random.Random(0)
    for _ in range(200):
        numbers = [rng.uniform(-1, 1) * 10 ** rng.randint(-6, 6) for _ in range(rng.randint(1, 8))]
        with numpy.printoptions(precision=20):
            text = rng.choice([str, repr])(rng.choice([list, tuple, numpy.array])(numbers))
        polynomial = parse_coefficients(text)
        assert polynomial(0.3) == pytest.approx(numpy.polyval(numbers, 0.3))
