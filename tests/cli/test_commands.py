import io
import json
import sys
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest

import tiller
from tiller.cli import main

LOG = """episode,obs_0,obs_1,obs_2,action,reward,terminated
1,1,0,0.5,0.5,1,0
1,0,1,-0.5,-1.5,2,1
2,1,0,0.25,1,7,0
"""
TRAIN = "train bc --updates 2 --agent.hidden 4 --agent.batch-size 2 --precision fp32 --eval-episodes 0 --out run"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("log.csv").write_text(LOG)
    Path("nan.csv").write_text(LOG.replace(",7,", ",nan,"))
    Path("profit.csv").write_text(LOG.replace("reward", "profit"))
    with h5py.File("long.h5", "w") as file:
        file.update(observations=np.zeros((3, 3)), actions=np.zeros(3), rewards=np.zeros(10), terminals=np.zeros(3))


def refusal(command, capsys, status=2):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main(command.split())
    out, err = capsys.readouterr()
    assert stop.value.code == status and not out
    assert "Traceback" not in err and len(" ".join(err.replace("─", "").split())) < 600
    return err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{TRAIN} --data gone.csv", "no file at gone.csv"),
        ("train iql --out run --data profit.csv", "no reward column"),
        (f"{TRAIN} --data log.csv --columns.observation speed", "'speed' is not a column"),
        (f"{TRAIN} --data nan.csv", "nan.csv: column 'reward' holds 'nan' in data row 3"),
        (f"{TRAIN} --data long.h5", "rewards has 10 rows, but actions has 3"),
        (f"{TRAIN} --data log.csv --env CartPole-v1", "does not fit CartPole-v1"),
        (f"{TRAIN} --data log.csv --env Nowhere-v0", "Nowhere-v0"),
        (f"{TRAIN} --data log.csv --agent.depth 3", "--agent.depth"),
        (f"{TRAIN} --data log.csv --agent.learning-rate -1", "learning_rate = -1"),
        (f"{TRAIN} --data log.csv --preset fast", "'fast' is not a preset"),
        (f"{TRAIN} --data log.csv --device abacus", "'abacus' is not a device"),
        (TRAIN, "--data"),
        ("train bc --data log.csv --updates 0 --out run", "updates = 0: Input should be greater than 0"),
        ("train dt --data log.csv --updates 1 --agent.heads 3 --out run", "heads"),
        *(
            (f"train iql --data log.csv --agent.hidden {n} {n} --out run", "networks or batches")
            for n in (10**7, 10**30)
        ),
        ("train iqll --data log.csv --updates 1 --out run", "Did you mean 'iql'"),
        ("inspect nan.csv --json", "data row 3"),
        ("eval run", "no run at run"),
    ],
)
def test_bad_input_stops_before_a_run_is_made(command, cause, capsys):
    assert cause in refusal(command, capsys)
    assert not Path("run").exists() and not Path("runs").exists()


def test_a_used_out_is_untouched(capsys):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path("run").rglob("*")}

    main(f"{TRAIN} --data log.csv".split())
    before = contents()
    assert "--out" in refusal(f"{TRAIN} --data log.csv --seed 1", capsys)
    assert before and contents() == before


def test_inspect_prints_json_or_text(capsys):
    main(["inspect", "profit.csv", "--columns.reward", "profit", "--json"])
    log = json.loads(capsys.readouterr().out)
    expected = {"episodes": 2, "steps": 3, "mean_return": 5, "max_return": 7, "terminated": 1, "truncated": 1}
    assert {key: log[key] for key in expected} == expected
    assert "1 truncated episodes lack" in log["warnings"][0]
    main(["inspect", "log.csv"])
    text = capsys.readouterr().out
    assert "2 (1 terminated, 1 truncated)" in text and "observation: obs_0, obs_1, obs_2" in text


def test_eval_prints_only_json_though_the_environment_talks(capsys, monkeypatch):
    def chatty():
        print("Starting the simulator")
        return gym.make("Pendulum-v1").unwrapped

    monkeypatch.setitem(gym.registry, "Chatty-v0", gym.envs.registration.EnvSpec("Chatty-v0", chatty, None, False, 5))
    main(f"{TRAIN} --data log.csv --env Chatty-v0".split())
    capsys.readouterr()
    main(["eval", "run", "--episodes", "2", "--seed", "7", "--json"])
    score = json.loads(capsys.readouterr().out)
    one, other = score["returns"]
    assert [score["episodes"], score["mean_return"], score["std_return"]] == pytest.approx(
        [2, (one + other) / 2, abs(one - other) / 2]
    )
    assert tiller.eval("run", episodes=1, seed=8).returns == pytest.approx([other], rel=1e-5)


def test_a_run_without_an_environment_needs_a_fitting_one_to_be_scored(capsys):
    main(f"{TRAIN} --data log.csv".split())
    assert "--env" in refusal("eval run", capsys)
    assert "CartPole-v1" in refusal("eval run --env CartPole-v1", capsys)


def test_flags_go_on_top_of_a_preset():
    flags = "--agent.expectile 0.9 --preset paper-adroit --agent.reward-scaling return-range"
    main(f"{TRAIN.replace('bc', 'iql')} --data log.csv {flags}".split())
    settings = tiller.Run("run").config["settings"]
    expected = {"inverse_temperature": 0.5, "expectile": 0.9, "reward_scaling": "return-range", "hidden": [4]}
    assert {key: settings[key] for key in expected} == expected


def test_divergence_has_a_status_of_its_own(capsys):
    command = f"{TRAIN.replace('bc', 'iql')} --data log.csv --agent.learning-rate 1e30"
    assert "Training stopped" in refusal(command, capsys, status=1)


def test_a_count_may_be_written_as_a_power_of_ten():
    Path("log.csv").write_text(LOG)
    main([*TRAIN.replace("--updates 2", "--updates=0.3e1").split(), "--data", "log.csv", "--checkpoint-every", "1e2"])
    assert [tiller.Run("run").config[name] for name in ("updates", "checkpoint_every")] == [3, 100]


def test_any_column_name_prints_as_text(monkeypatch):
    Path("log.csv").write_text(LOG.replace("obs_0", "obs_Δ\x1b[2J"), encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    main(["inspect", "log.csv"])
    assert rb"obs_\u0394\x1b[2J" in output.buffer.getvalue()


RIG = """import gymnasium as gym, numpy as np
class Rig(gym.Env):
    observation_space = action_space = gym.spaces.Box(0, 1, (1,))
    def __init__(self, pumps=1):
        np.zeros(pumps).max()
    def reset(self, *, seed=None, options=None):
        self.readings = iter([0, 0])
        return np.zeros(1), {}
    def step(self, action):
        if next(self.readings, None) is None:
            raise ConnectionResetError("no answer")
        return np.zeros(1), 0, False, False, {}
gym.register("Rig-v0", Rig)
"""


def test_an_environments_own_exception_says_where_it_came_from(capsys, monkeypatch):
    Path("rig.py").write_text(RIG)
    for pumps, kind in (("0", "ValueError"), ("'two'", "TypeError")):
        message = refusal(f"collect random --env rig:Rig-v0(pumps={pumps}) --episodes 1 --to log", capsys)
        assert f"{kind} came from {Path.cwd() / 'rig.py'}, line 5, in __init__" in message
    message = refusal("collect random --env rig:Rig-v0 --episodes 1 --seed 4 --to log", capsys)
    assert "no answer\nThis came from rig:Rig-v0, at step 3 of the episode with seed 4" in message
    assert "rig.py, line 11, in step" in message
    assert "came from" not in refusal("collect random --env absent:Rig-v0 --episodes 1 --to log", capsys)


def test_an_offline_agent_needs_no_budget(monkeypatch):
    monkeypatch.setattr(tiller.agents.IQLConfig, "default_updates", (3, 9))  # The real ones take too long here.
    main(["train", "iql", "--data", "log.csv", "--out", "run"])
    assert tiller.Run("run").metrics[-1]["updates"] == 3
