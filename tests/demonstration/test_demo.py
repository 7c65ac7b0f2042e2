import runpy
from pathlib import Path

import pytest

import tiller
from tiller.cli import main
from tiller.demonstration.pendulum import LOG


def test_the_demo_clearly_beats_its_log(tmp_path, capsys):
    main(["demo", "--out", str(tmp_path)])
    random, log, trained = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:4])
    assert random + 300 < log < trained - 300
    assert log == pytest.approx(tiller.inspect(LOG).mean_return, abs=0.06)
    assert trained == pytest.approx(tiller.eval(tmp_path, episodes=30, seed=1000).mean_return, abs=0.06)


def test_the_log_is_small_and_reads_without_a_guess():
    assert LOG.stat().st_size < 400_000
    assert tiller.inspect(LOG).warnings == ()


def test_the_script_makes_the_shipped_log():
    made = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "make_demo_log.py"))["play"]()
    shipped = tiller.load_dataset(LOG)
    assert made["actions"].shape == shipped.actions.shape
    # Not to the bit: another maths library may round one step differently, and the rest of that episode then departs.
    assert (made["actions"] == shipped.actions).mean() > 0.9
