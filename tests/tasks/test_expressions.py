import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tiller import TillerError
from tiller.tasks.expressions import Expression

VALUES = dict(zip("abc", np.random.default_rng(0).uniform(-3, 3, (3, 12)).round(1), strict=True))


def read(name, shift):
    return np.roll(VALUES[name], -shift)


def value(text, reader=read, library=np, codes=None):
    return Expression(text, VALUES, "reward").evaluate(reader, library, codes)


def applied(template, function, *parts):
    """A strategy for an expression's text, beside the value that NumPy gives it."""

    def build(chosen):
        texts, values = zip(*chosen, strict=True)
        return template.format(*texts), np.asarray(function(*values), float)

    return st.tuples(*parts).map(build)


def grown(part):
    return st.one_of(
        applied("(-{})", np.negative, part),
        applied("abs({})", np.abs, part),
        applied("tanh({})", np.tanh, part),
        applied("sqrt(abs({}))", lambda x: np.sqrt(np.abs(x)), part),
        applied("log(1 + exp(min({}, 5)))", lambda x: np.log(1 + np.exp(np.minimum(x, 5))), part),
        applied("(not {})", np.logical_not, part),
        applied("(clip({}, -9, 9) ** 2)", lambda x: np.clip(x, -9, 9) ** 2, part),
        applied("({} + {})", np.add, part, part),
        applied("({} - {} * {})", lambda x, y, z: x - y * z, part, part, part),
        applied("({} / (1 + abs({})))", lambda x, y: x / (1 + np.abs(y)), part, part),
        applied("max({}, {}, {})", lambda x, y, z: np.maximum(np.maximum(x, y), z), part, part, part),
        applied("({} < {} <= {})", lambda x, y, z: (x < y) & (y <= z), part, part, part),
        applied("({} != {})", np.not_equal, part, part),
        applied("({} and {} or {})", lambda x, y, z: np.logical_or(np.logical_and(x, y), z), part, part, part),
        applied("({} if {} else {})", lambda x, test, y: np.where(test != 0, x, y), part, part, part),
    )


LEAVES = [
    (template.format(name), read(name, shift))
    for name in VALUES
    for template, shift in [("{}", 0), ("next({})", 1), ("prev({})", -1), ("prev(prev({}))", -2)]
]
EXPRESSIONS = st.recursive(st.sampled_from([*LEAVES, ("0", 0.0), ("2.5", 2.5)]), grown, max_leaves=12)


@settings(max_examples=300)
@given(EXPRESSIONS)
def test_expressions_agree_with_numpy(drawn):
    np.testing.assert_allclose(value(f"{drawn[0]} + a"), drawn[1] + VALUES["a"], rtol=1e-12, atol=1e-12)


@settings(max_examples=200)
@given(st.text("abc()+-*/<>=,.' 01ifelsnot[]:_\n#\\", max_size=20))
def test_any_text_gives_a_value_or_a_message(text):
    try:
        assert np.shape(value(text)) == (12,)
    except TillerError as error:
        assert "reward" in str(error)


def test_tensors_give_the_same_values_and_the_gradient_of_the_branch_taken():
    tensors = {name: torch.tensor(each, requires_grad=True) for name, each in VALUES.items()}
    text = "(sqrt(a) if a > 0 else -a) + clip(b, -1, 1) * c"
    result = value(text, lambda name, shift: tensors[name], torch)
    result.sum().backward()
    a = VALUES["a"]
    np.testing.assert_allclose(result.detach(), value(text))
    np.testing.assert_allclose(tensors["a"].grad, np.where(a > 0, 0.5 / np.sqrt(np.abs(a)), -1))


def test_a_nan_is_never_taken_for_false():
    holes = lambda name, shift: np.array([np.nan, 1.0])  # noqa: E731
    for text in ("a > 5", "not a", "a and b", "1 if a else 0", "max(a, 0)"):
        assert np.isnan(value(text, holes)).tolist() == [True, False], text


def test_words_match_in_any_letter_case():
    modes = lambda name, shift: np.array([0.0, 1.0])  # noqa: E731
    assert value('a == "Auto"', modes, codes={"man": 0, "auto": 1}).tolist() == [0, 1]


def test_the_excess_of_a_range_is_the_distance_past_its_nearer_end():
    excess = Expression("-1 <= a <= 2", VALUES, "limit").excess(lambda name, shift: np.array([-4.0, 0.0, 2.5]))
    assert excess.tolist() == [3, -1, 0.5]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("__import__('os')", "'__import__' is not a function that reward may call"),
        ("a.real", "`a.real` is not allowed"),
        ("abs(a).sum()", "`abs(a).sum()` is not allowed"),
        ("[a for a in b]", "`[a for a in b]` is not allowed"),
        ("(lambda: a)()", "is not allowed"),
        ("import os", "cannot be read from 'import os' on"),
        ("a ^ 2", "Write a power as **"),
        ("sqr(a)", "Did you mean 'sqrt'"),
        ("clip(a, 1)", "clip is given 2 values, and takes 3"),
        ("next(next(a))", "more than one step ahead"),
        ("a + 'x'", "`'x'` is not allowed"),
        ("3 + 4", "uses none of the task's names"),
        ("(" * 1500 + "a" + ")" * 1500, "nested over 100 levels"),
        ("-" * 3000 + "a", "nested over 100 levels"),
        ("a" + "+a" * 1900, "nested over 100 levels"),
        ("a + " * 10**6 + "a", "over 4,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_anything_else_is_refused_with_its_place(text, words):
    with pytest.raises(TillerError, match=re.escape(words)) as caught:
        Expression(text, VALUES, "reward")
    assert "reward" in str(caught.value) and len(str(caught.value)) < 400


def test_a_huge_power_overflows_and_does_not_hang():
    assert np.isinf(value("a + 9 ** 9 ** 9 ** 9")).all()
