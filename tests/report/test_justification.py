"""The texts say what the model found, can be pasted, and reproduce the pair."""

import ast
import html
import json
import re
from dataclasses import replace

import jax.numpy as jnp
import pytest
import torch
from jax._src.public_test_util import default_tolerance
from markdown_it import MarkdownIt
from torch.testing._comparison import default_tolerances

import tolmodel
from tolmodel import Tolerance, bf16, blocked, recommend, uniform
from tolmodel.formats import FORMATS
from tolmodel.model.analysis import Alternative, Step
from tolmodel.report.defaults import library_defaults
from tolmodel.report.layout import share

DESCRIPTIONS = [
    {"op": "sr_mean", "dtype": torch.bfloat16, "n": 100_000},
    {"op": "cast", "dtype": "e4m3", "inputs": uniform(-0.1, 1 / 3), "flake_rate": 1e-9},
    {"op": "ulp", "dtype": bf16, "ulps": 2, "scale": 8},
    {"op": "mean", "dtype": "half", "n": 16, "order": blocked(4), "reference": {"order": "tree"}},
]


@pytest.fixture(scope="module", params=DESCRIPTIONS, ids=lambda description: description["op"])
def each(request):
    return recommend(**request.param)


@pytest.fixture(scope="module")
def tol():
    return recommend("sum", bf16, n=16, accum_dtype=bf16, reference="exact")


def test_every_text_ends_in_a_call_that_reproduces_the_pair(each):
    for text in (each.explain(), each.markdown(), each.docstring(), each.comment()):
        last = text[text.rindex("tolmodel.recommend(") :].removesuffix("\n```").replace("\n#", "")
        last = last.replace("\n", "")
        assert last.endswith(f"tolmodel {tolmodel.__version__}")
        assert (
            eval(re.search(r"tolmodel\.recommend\(.*\)", last)[0], {"tolmodel": tolmodel}) == each
        )
        assert f"atol={each.atol!r}, rtol={each.rtol!r}" in text


def test_the_record_is_strict_json(each):
    record = each.to_dict()
    assert json.loads(json.dumps(record, allow_nan=False)) == record
    assert (record["atol"], record["rtol"], record["missed"]) == (*each, list(each.missed))


def test_the_explanation_holds_the_answer_then_assumptions_steps_and_faults(tol):
    text = tol.explain(full=True)
    parts = [str(tol), "\nAssumptions", *(step.formula for step in tol.steps), "\nFaults"]
    place = 0
    for part in parts:
        place = text.index(part, place)
    assert "1 run in 1,000,000" in text
    for fault in tol.catch_rates:
        assert re.search(rf"{fault} +{'caught' if fault in tol.caught else 'missed'}", text)


def test_defaults_are_marked_and_arguments_of_other_ops_left_out(tol):
    marked = {
        line.partition("=")[0]: line.endswith("(default)") for line in tol.to_dict()["assumptions"]
    }
    assert [marked[name] for name in ("n", "accum_dtype", "reference")] == [False] * 3
    assert [marked[name] for name in ("inputs", "order", "numel", "flake_rate")] == [True] * 4
    assert "accum_dtype=" not in recommend("cast", bf16).explain()


def test_it_says_what_knowing_the_order_would_gain(tol):
    tree = recommend("sum", bf16, n=16, accum_dtype=bf16, reference="exact", order="tree")
    assert re.search(rf'order="tree".*{tree}.*narrower', tol.explain(full=True))


def test_an_alternative_with_no_finite_pair_is_left_out(tol):
    overflows = Alternative("if it were huge", {"dtype": "fp16", "inputs": tolmodel.constant(6e4)})
    changed = replace(tol, analysis=replace(tol.analysis, alternatives=(overflows,)))
    assert changed.to_dict()["alternatives"] == []


@pytest.mark.parametrize(
    ("dtype", "reference"),
    [(torch.bfloat16, "exact"), (torch.bfloat16, "rounded"), (torch.float8_e4m3fn, "rounded")],
)
def test_the_printed_assertion_passes_a_right_kernel_and_fails_a_wrong_one(dtype, reference):
    x = torch.randn(4096, generator=torch.Generator().manual_seed(0))
    assertion = recommend("cast", dtype, reference=reference).to_dict()["assertion"]
    names = {"torch": torch, "expected": x if reference == "exact" else x.to(dtype)}
    exec(assertion, {**names, "actual": x.to(dtype)})
    with pytest.raises(AssertionError, match="not close"):
        exec(assertion, {**names, "actual": (1.5 * x).to(dtype)})


def test_any_analysis_renders_and_its_words_stay_text(tol):
    words = 'a <b>tag</b> *star* _low_ `tick` [link](x) """ \\N\n# end'
    analysis = replace(
        tol.analysis,
        steps=(Step(words, words),),
        assumptions=(words,),
        warnings=(words,),
        alternatives=(),
        faults=lambda: {"new_fault": tol.analysis.distribution},
    )
    traced = Tolerance(replace(tol.problem, op="function", stated={"op": words}), analysis, tol.fit)
    assert re.search("new_fault +missed: new fault", traced.explain(full=True))
    assert "recommend_for(fn, *args)" in traced.comment()
    rendered = MarkdownIt().render(traced.markdown())
    assert html.unescape(rendered).count(" ".join(words.split())) >= 4
    assert "<b>tag" not in rendered + traced._repr_html_()
    assert traced._repr_html_().count(html.escape(words)) >= 4
    assert ast.literal_eval(f'"""{traced.docstring()}"""') == traced.docstring()
    assert ast.parse(traced.comment()).body == []


def test_library_defaults_are_those_of_the_libraries():
    for name, fmt in FORMATS.items():
        dtype, expected = getattr(torch, name, None), {}
        if dtype is not None and any(pair := default_tolerances(dtype)):
            expected["torch"] = pair[::-1]
        if hasattr(jnp, name) and (both := default_tolerance().get(jnp.dtype(name))):
            expected["JAX"] = (both, both)
        if not name.endswith("fnu"):
            assert library_defaults(fmt) == expected, name


def test_it_says_how_the_defaults_would_fare(tol):
    assert re.search(
        r"torch bfloat16 +atol=1e-05, rtol=0.016: fails an estimated", tol.explain(full=True)
    )
    assert re.search(
        r"JAX bfloat16 .*safe; misses .*nearest", recommend(**DESCRIPTIONS[0]).explain(full=True)
    )


def test_a_share_is_never_rounded_to_none_or_all():
    shown = [share(chance) for chance in (0, 1e-6, 0.0233, 0.99999, 1)]
    assert shown == ["0%", "1e-06", "2.33%", "over 99.9%", "100%"]
