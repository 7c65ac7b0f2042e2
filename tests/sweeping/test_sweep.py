import json
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tiller
from tiller import TillerError
from tiller.cli import main
from tiller.sweeping import trials as local_trials
from tiller.sweeping.plans import read_plan

TRAIN = '[train]\ndata = "log.csv"\nupdates = 20\n'
# It kills its process once, after a checkpoint.
FRAGILE = """
import os, pathlib, tiller
from tiller.agents.bc import BC

class Fragile(BC):
    def update(self, batch):
        if self.scheduler.steps == 7 and not (mark := pathlib.Path("died")).exists():
            mark.touch()
            os.kill(os.getpid(), 9)
        return super().update(batch)

@tiller.core.settings
class Config(tiller.agents.BCConfig):
    def build(self, setup):
        return Fragile(self, setup)
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("log.csv").write_text("obs,action,reward,terminal\n0.5,0.5,1,0\n-0.5,-0.5,1,1\n")
    return lambda text: (Path("plan.toml").write_text(text), Path("plan.toml"))[1]


def test_a_grid_crosses_everything_and_an_agents_own_settings_go_to_it_alone(write):
    search = '[search]\n"agent.batch_size" = [2, 4]\niql.expectile = [0.6, 0.7, 0.8]'
    _, trials = read_plan(write(f'agents = ["bc", "iql"]\nseeds = [3, 4]\n{TRAIN}bc.hidden = [8]\n{search}'))
    assert len({trial.name for trial in trials}) == 2 * 2 + 2 * 3 * 2
    assert trials[0].config == {"data": "log.csv", "updates": 20, "agent": {"hidden": [8], "batch_size": 2}}
    assert (trials[-1].seed, trials[-1].config["agent"]) == (4, {"batch_size": 4, "expectile": 0.8})


def test_a_random_search_covers_its_ranges_and_more_samples_only_add(write):
    search = "[search.agent]\nlearning_rate = {low = 1e-5, high = 1e-1, log = true}\nbatch_size = {low = 1, high = 3}"
    few, many = (read_plan(write(f'agents = ["bc"]\nsamples = {n}\n{TRAIN}{search}'))[1] for n in (5, 200))
    rates = sorted(trial.choices["agent.learning_rate"] for trial in many)
    assert few == many[:5] and {trial.choices["agent.batch_size"] for trial in many} == {1, 2, 3}
    assert 1e-5 <= rates[0] < 2e-5 and 3e-4 < rates[100] < 3e-3 and 0.05 < rates[-1] <= 0.1


@pytest.mark.parametrize(
    ("top", "rest", "message"),
    [
        ("seed = [1]", "", "Did you mean 'seeds'"),
        ("", "seed = 1", "set by `seeds`"),
        ("", "env_steps = 5", "needs an environment"),
        ("", "[search]\nagent.learnig_rate = [1]", "Did you mean 'learning_rate'"),
        ("", "[search]\nagent.batch_size = [4, 0]", "batch_size = 0"),
        ("", "[search]\nagent.batch_size = 4", "must be a list"),
        ("", "[search]\nagent.batch_size = {low = 1, high = 4}", "has no grid"),
        ("samples = 1000000000", "", "at most 10,000"),
    ],
)
def test_mistakes_are_named_before_anything_runs(write, top, rest, message):
    with pytest.raises(TillerError, match=message):
        tiller.sweep(write(f'agents = ["bc"]\n{top}\n{TRAIN}{rest}'))
    assert not Path("runs").exists()


def test_a_killed_trial_carries_on_a_hopeless_one_is_named_and_the_rest_are_ranked(write, capsys, monkeypatch):
    Path("fragile.py").write_text(FRAGILE)
    monkeypatch.syspath_prepend(Path.cwd())
    top = 'agents = ["fragile:Config"]\nmetric = "loss"\ngoal = "min"\n'
    plan = write(f"{top}{TRAIN}agent.hidden = [8]\n[search]\nagent.learning_rate = [1e-6, 0.03, 1e30]")
    with pytest.raises(SystemExit, match="1"):
        main(["sweep", str(plan), "--json", "--processes", "1"])
    result = json.loads(capsys.readouterr().out)
    assert [each["choices"]["agent.learning_rate"] for each in result["ranking"]] == [0.03, 1e-6]
    assert [start["step"] for start in tiller.Run(result["ranking"][1]["runs"][0]).provenance] == [0, 6]
    ((name, cause),) = result["failures"].items()
    assert "lower learning rate" in cause and len(tiller.Run(f"runs/plan/{name}").provenance) == 1
    assert "learning_rate" in Path(result["report"]).read_text()

    main(["sweep", str(write(plan.read_text().replace(", 1e30", "")))])
    printed = capsys.readouterr()
    assert "Running 0 of 2" in printed.err and "agent.learning_rate=0.03" in printed.out.splitlines()[1]
    Path("log.csv").write_text(Path("log.csv").read_text().replace("0.5", "0.4"))
    with pytest.raises(TillerError, match="have changed since"):
        tiller.sweep(plan)


def test_an_interrupted_sweep_stops_its_trials_and_carries_on(write):
    plan = write(f'agents = ["bc"]\n{TRAIN.replace("20", "1500")}agent = {{hidden = [2], batch_size = 1}}')
    driver = subprocess.Popen([sys.executable, "-m", "tiller", "sweep", plan])
    while driver.poll() is None and not any(path.stat().st_size for path in Path().glob("runs/plan/*/metrics.jsonl")):
        time.sleep(0.01)
    os.kill(driver.pid, signal.SIGTERM)
    assert driver.wait() == 128 + signal.SIGTERM
    run = tiller.Run(tiller.sweep(plan, progress=False).ranking[0].runs[0])
    assert 0 < run.provenance[1]["step"] < run.metrics[-1]["step"] == 1500


def test_trials_are_stopped_with_a_checkpoint_where_terminate_is_a_kill(write, monkeypatch):
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "terminate", multiprocessing.process.BaseProcess.kill)
    plan = write(f'agents = ["bc"]\n{TRAIN.replace("20", "1000000")}agent = {{hidden = [2], batch_size = 1}}')

    def interrupt(sentinels):
        while not any(path.stat().st_size for path in Path().glob("runs/plan/*/metrics.jsonl")):
            assert not multiprocessing.connection.wait(sentinels, 0.01)
        raise KeyboardInterrupt

    monkeypatch.setattr(local_trials, "wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tiller.sweep(plan, progress=False)
    assert len(list(Path().glob("runs/plan/*/checkpoints/*/manifest.json"))) == 1


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_trials_are_not_forked_on_a_mac_or_on_windows(platform, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)
    assert local_trials._process_context().get_start_method() == "spawn"
