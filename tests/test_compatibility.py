"""Every model node in every case gives a right picture with true counts, or a short refusal before sampling.

The outcomes are the tables of docs/compatibility.md. `--write-compatibility` rewrites them.
"""

import re
from contextlib import contextmanager

import pytest
import torch

from compatibility_cases import GRAPHS, MODELS
from support import error, forecast, modulation, profile, report, tea, text_stream
from tools.benchmarks.tables import markdown_table
from tools.environment import PACK

DOCS = PACK / "docs" / "compatibility.md"
NODES = {
    "TeaCache Apply": lambda model: tea(model, coefficients="0.1", threshold=0.15),  # every other step
    "Forecast Cache": forecast,
    "Modulation Offload": modulation,
    "Text Stream Offload": text_stream,
    "Profile Model": profile,
    "Forecast and the last three": lambda model: profile(text_stream(modulation(forecast(model)))),
}


@contextmanager
def counting_passes():
    """Counts the blocks that really run, in whichever copy of the model runs."""
    passes = []

    def count(module, _):
        if type(module).__name__ in (
            "DoubleStreamBlock",
            "JointBlock",
            "QwenImageTransformerBlock",
            "WanAttentionBlock",
            "UNetModel",
        ):
            passes.append(1)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield passes


def outcome(case, build, plain, plain_passes):
    with counting_passes() as passes:
        try:
            result = case.sample(build(case.load()))
        except ValueError as refusal:
            assert not passes
            assert len(str(refusal)) < 250
            return "refused"
    figures = report(result)
    if figures["skipped_calls"]:
        assert error(plain, result) < case.tolerance
        assert len(passes) < len(plain_passes)
    else:
        assert error(plain, result) < 1e-4
        assert len(passes) == len(plain_passes)
    share = figures["computed_calls"] / (figures["computed_calls"] + figures["skipped_calls"])
    assert share == pytest.approx(len(passes) / len(plain_passes), abs=case.count_slack)
    if figures["cache"]:
        return "yes" if figures["skipped_calls"] else "runs in full"
    return "yes" if "offload" in figures or "profile" in figures else "passes through"


@pytest.fixture(scope="module")
def outcomes(request):
    rows = {}
    yield rows
    if request.config.getoption("--write-compatibility"):
        tables = iter(
            markdown_table([title, *NODES], [[name, *rows[name]] for name in cases]) + "\n"
            for title, cases in (("Model", MODELS), ("Graph", GRAPHS))
        )
        text = re.sub(
            r"^\| (Model|Graph) \|.*\n(\|.*\n)*", lambda _: next(tables), DOCS.read_text("utf-8"), flags=re.MULTILINE
        )
        DOCS.write_text(text, "utf-8")


@pytest.mark.parametrize("name", MODELS | GRAPHS)
def test_case(name, outcomes, request):
    case = (MODELS | GRAPHS)[name]
    other = case.patch or (lambda model: model)
    with counting_passes() as plain_passes:
        plain = case.sample(other(case.load()))
    row = outcomes[name] = []
    for ours in NODES.values():
        row.append(outcome(case, lambda model, ours=ours: ours(other(model)), plain, plain_passes))
        if case.patch:
            assert outcome(case, lambda model, ours=ours: other(ours(model)), plain, plain_passes) == row[-1]
    if not request.config.getoption("--write-compatibility"):
        assert f"| {' | '.join([name, *row])} |" in DOCS.read_text("utf-8")
