from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiller
from tiller.cli import main
from tiller.reporting import RunSummary, StoredEstimate, render_page
from tiller.reporting.groups import group_curve, interquartile_mean, summarise


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, text):
        self.texts.append(text)

    def after(self, text, count):
        return self.texts[self.texts.index(text) + 1 :][:count]


def trial(name, returns, **settings):
    metrics = [{"step": step, "mean_return": value} for step, value in returns.items()]
    return RunSummary(name=name, seed=0, settings={"agent": "bc"} | settings, metrics=metrics, logged_return=12.5)


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean(np.array([1000.0, 1, 2, 3, 4, -50, 0, 9])) == 2.5


def test_the_interval_of_three_seeds_spans_them():
    # A resample is all one seed with chance 1/27, which is above 2.5%.
    assert np.ravel(summarise(np.array([[0.0, 3, 9]]))).tolist() == [4, 0, 9]


def test_seeds_are_compared_only_at_steps_that_all_have_reached():
    curve = group_curve([trial("a", {10: 0, 30: 20}), trial("b", {10: 2, 20: 2, 40: 2})], "mean_return")
    assert (curve.steps.tolist(), curve.middle.tolist()) == ([10, 20, 30], [1, 6, 11])


def test_seeds_are_grouped_and_only_differing_settings_stand_out():
    seeds = [trial(f"fast-{i}", {1: value}, rate=0.5, width=8) for i, value in enumerate([0, 3, 9])]
    page = Page(render_page([*seeds, trial("slow", {1: 7}, rate=0.1, width=8)]))
    assert page.after("fast-0 and 2 more", 5) == ["bc", "3", "4", "0 to 9", "12.5"]
    differing = page.texts[page.texts.index("Settings that differ") : page.texts.index("Settings in common")]
    assert differing[-3:] == ["rate", "0.5", "0.1"] and "width" not in differing
    assert "the logs: 12.5" in page.texts


@given(st.lists(st.floats(-1e30, 1e30, width=64).map(np.float32).map(float), min_size=1, max_size=4))
def test_any_finite_curve_is_drawn(values):
    markup = render_page([trial("a", dict(enumerate(values, 1)))])
    assert "<polyline" in markup and "nan" not in markup


def test_text_from_a_run_stays_text_and_the_page_loads_nothing(tmp_path):
    data = tiller.data.from_steps([[1.0], [2.0]], [-0.5, 0.5], [0, 1], [0, 1])
    run = tiller.train(tiller.agents.BCConfig(hidden=(4,)), data=data, updates=2, out=tmp_path / "<script>")
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "\\"><img src=x>": 1}\n')
    own = Page((run.path / "report.html").read_text())
    main(["report", str(run.path), "--to", str(tmp_path / "again.html")])
    for page in (own, Page((tmp_path / "again.html").read_text())):
        assert "<script>" in page.texts and "svg" in page.tags
        assert not page.tags & {"script", "img", "link"} and not page.attributes & {"src", "href"}
    with pytest.raises(tiller.TillerError, match=r"must end in \.html"):
        tiller.report(run, to=run.path / "config.json")


def test_estimates_are_ranked_only_against_those_on_the_same_footing():
    discounting = {"data": "<b>.csv", "fingerprint": "f", "gamma": 0.9, "horizon": 50, "behaviour_value": 4.0}
    low = StoredEstimate(step=10, value=1, low=0, high=2, verdict="worse", warnings=["<script>"], **discounting)
    high = replace(low, value=7, low=6, high=8, verdict="better", warnings=[])
    found = {"a": [low], "b": [high, replace(high, gamma=0.5, value=99)]}
    page = Page(render_page([replace(trial(name, {1: 0}), appraisals=each) for name, each in found.items()]))
    assert page.after("Warnings", 11) == [
        "b",
        "10",
        "7",
        "6 to 8",
        "better",
        "a",
        "10",
        "1",
        "0 to 2",
        "worse",
        "<script>",
    ]
    assert page.texts.count("Warnings") == 2 and not page.tags & {"script", "b"}


def test_damaged_estimates_are_reported_and_left_out(tmp_path, caplog):
    data = tiller.data.from_steps([[1.0], [2.0]], [-0.5, 0.5], [0, 1], [0, 1])
    run = tiller.train(tiller.agents.BCConfig(hidden=(4,)), data=data, updates=2, out=tmp_path / "run")
    (run.path / "estimates.json").write_text('{"format": 1, "estimates": [{"step": 2}]}')
    assert "Estimated" not in tiller.report(run).read_text()
    assert "estimates.json is damaged" in caplog.text
