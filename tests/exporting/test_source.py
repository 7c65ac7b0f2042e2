"""Exports as C and as Structured Text. Their guards are tested with those of `Actor`, in tests/tasks."""

import dataclasses
import re
import shutil
import subprocess
from pathlib import Path

import blark.parse
import gymnasium as gym
import numpy as np
import pytest
import tank
import torch
from controllers import STRICT, InActor, InText, exported, passes_under_the_sanitizers
from gymnasium import spaces
from torch import nn

import tiller
from tiller import TillerError, agents
from tiller.cli import main
from tiller.exporting.graph import StepGraph
from tiller.exporting.source.c import CFiles
from tiller.exporting.source.interpreter import Interpreter
from tiller.exporting.source.names import identifiers
from tiller.exporting.source.structured_text import FunctionBlock

ROOT = Path(__file__).parents[2]
SMALL = {"hidden": (16,), "batch_size": 4}
ROLLOUT = SMALL | {"envs": 1, "length": 4, "epochs": 1}
QUIET = {"eval_episodes": 0, "progress": False}


@pytest.fixture(scope="module")
def tank_log(tmp_path_factory):
    return tank.write(tmp_path_factory.mktemp("tank") / "log.csv", tank.rows(60))


@pytest.fixture(scope="module")
def tank_run(tank_log):
    config = agents.BCConfig(**SMALL)
    return tiller.train(config, data=tank_log, task=tank.task(), updates=1, out=tank_log.parent / "run", **QUIET)


@pytest.mark.parametrize("agent", [agents.PIDConfig, agents.PathwiseConfig])
def test_source_code_drives_the_dryer_as_actor_does(agent, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from examples import dryer

    dryer.write_export(tmp_path / "log.csv", steps=1500)
    task = dataclasses.replace(tiller.Task.load(ROOT / "examples/dryer.toml"), history=6, episode=100)
    config = agent(horizon=3, new_model=tiller.models.ModelConfig(updates=0))
    run = tiller.train(config, data=tmp_path / "log.csv", task=task, updates=2, out=tmp_path / "run", **QUIET)
    for name in ("loop.c", "loop.st"):
        controller, actor, plant, moved = exported(run, tmp_path / name), InActor(run), dryer.Dryer(), 0
        for step in range(80):
            if step % 16 == 0:  # An untrained policy would drive the plant out of the logs.
                now, _ = plant.reset(seed=0)
            readings = [np.nan if 50 <= step < 55 and each == "feed" else float(now[each]) for each in dryer.NAMES]
            (actions, status), expected = controller(readings), actor(readings)
            np.testing.assert_allclose(actions, expected[0], atol=1e-3, rtol=0)
            assert status == expected[1]
            now, moved = plant.step(actions)[0], moved + (status == 0)
        assert moved == 75
    narrow = StepGraph(tiller.load_policy(run), masked=False, float32=True)
    assert {each.dtype for each in narrow(*narrow.example.values())} == {torch.float32, torch.int32}
    assert passes_under_the_sanitizers(tmp_path / "loop.c")


class Panel(gym.Env):
    """Sees a dial and a mode, and sets two switches under a mask."""

    observation_space = spaces.Dict(dial=spaces.Box(-3, 3, (2,)), mode=spaces.Discrete(5, start=1))
    action_space = spaces.MultiDiscrete([3, 2], start=[5, -1])

    def reset(self, *, seed=None, options=None):
        self.random = np.random.default_rng(seed)
        return self.step(None)[::4]

    def step(self, action):
        seen = {"dial": self.random.uniform(-3, 3, 2).astype(np.float32), "mode": self.random.integers(1, 6)}
        mask = np.array([*self.random.permutation([1, 1, 0]), 1, self.random.integers(2)])
        return seen, 0.0, False, False, {"action_mask": mask}


def encoder(spec):
    return nn.Sequential(nn.Linear(3, 14), nn.LayerNorm(14), nn.GELU(), nn.Linear(14, 4), nn.SiLU(), nn.LeakyReLU())


@pytest.mark.parametrize(
    ("config", "env", "options"),
    [
        (agents.SACConfig(**SMALL), "Pendulum-v1", {}),
        (agents.TD3Config(**SMALL), "Pendulum-v1", {"encoder": encoder}),
        (agents.DQNConfig(**SMALL), "CartPole-v1", {}),
        (agents.PPOConfig(**ROLLOUT, memory=4), "Pendulum-v1", {}),
        (agents.PPOConfig(**ROLLOUT), Panel, {}),
    ],
    ids=["squashed", "own encoder", "greedy", "memory", "masked choices"],
)
def test_each_kind_of_network_acts_as_its_policy(config, env, options, tmp_path):
    run = tiller.train(config, env=env, env_steps=4, out=tmp_path / "run", **options, **QUIET)
    actor, world = tiller.Actor(tiller.load_policy(run, **options)), gym.make(env) if isinstance(env, str) else env()
    controllers = [exported(run, tmp_path / name, **options) for name in ("loop.c", "loop.st")]
    seen, info = world.reset(seed=0)
    for _ in range(8):
        action = actor(seen, action_mask=info.get("action_mask"))
        readings = [*seen["dial"], seen["mode"], *info["action_mask"]] if env is Panel else seen
        for controller in controllers:
            np.testing.assert_allclose(controller(readings)[0], np.ravel(action), atol=1e-5)
        seen, *_, info = world.step(action)
    assert passes_under_the_sanitizers(tmp_path / "loop.c")


@pytest.mark.parametrize(("labels", "given"), [(("heat", "cool"), [1, 0]), ((10, 30), [10, 30])])
def test_a_label_is_given_if_it_is_a_number_and_is_named_otherwise(tmp_path, labels, given):
    (tmp_path / "log.csv").write_text("obs_temp,action,reward,terminal\n15,{},1,0\n25,{},1,1\n".format(*labels))
    config = agents.BCConfig(**SMALL, learning_rate=0.1)
    run = tiller.train(config, data=tmp_path / "log.csv", updates=30, out=tmp_path / "run", **QUIET)
    for name in ("loop.c", "loop.st"):
        controller = exported(run, tmp_path / name)
        assert [controller([temp])[0].item() for temp in (15, 25, np.nan)] == [*given, given[1]]
    names = re.findall(r"LOOP_CHOICE_\w+", (tmp_path / "loop.h").read_text())
    assert names == (["LOOP_CHOICE_COOL", "LOOP_CHOICE_HEAT"] if "heat" in labels else [])


AWKWARD = {
    "TIC-101.PV": "TIC_101_PV",
    "2nd stage": "2nd_stage",
    "Température": "Temperature",
    "END_IF": "END_IF",
    "flow": "flow",
    "Flow": "Flow_2",
    "flow__2_": "flow_2_2",
    "a */ abort(); /* ??/": "a_abort",
    "b *) status := 7; (* {x} 'y // \\": "b_status_7_x_y",
    "温度\n#error": "error",
    "温度": "tag",
}


def test_awkward_tags_give_valid_and_distinct_names_and_never_become_code(tmp_path):
    assert identifiers(AWKWARD) == list(AWKWARD.values())
    random = np.random.default_rng(0)
    log = {f"column {at} */ *)": random.normal(size=12) for at in range(len(AWKWARD) + 1)} | {"t": np.arange(12.0)}
    *columns, last, _ = log
    task = tiller.Task(
        time="t",
        history=2,
        episode=10,
        measurements={name: {"column": at, "unit": "*/ *)"} for name, at in zip(AWKWARD, columns, strict=True)},
        actions={"status": {"column": last, "low": -9, "high": 9, "fallback": 0}},
    )
    run = tiller.train(agents.BCConfig(hidden=(1,)), data=log, task=task, updates=1, out=tmp_path / "run", **QUIET)
    readings, actor = np.linspace(0, 0.5, 12), InActor(run)
    expected = actor(readings)[0]
    for name in ("loop.c", "loop.st"):
        np.testing.assert_allclose(exported(run, tmp_path / name)(readings)[0], expected, atol=1e-5)

    code = subprocess.run([*STRICT, "-E", "-P", "-xc", tmp_path / "loop.h"], capture_output=True, text=True).stdout
    names = [f"LOOP_IN_{name.upper()}," for name in (*AWKWARD.values(), "status")]
    assert code.split("}")[0].split() == ["enum", "{", *names, "LOOP_READINGS"]
    parsed = blark.parse.parse_source_code((tmp_path / "loop.st").read_text("utf-8"))
    assert parsed.exception is None
    (block,) = parsed.transform().items
    inputs = [str(each.variables[0].name) for each in block.declarations[0].items]
    assert inputs[3:] == [f"in_{name}" for name in (*AWKWARD.values(), "status")]


def test_the_header_states_the_true_memory_and_the_operations(tank_run, tmp_path, capsys):
    main(["export", str(tank_run.path), "--to", str(tmp_path / "2nd-loop.c")])
    assert capsys.readouterr().out.count("Wrote") == 3
    header = (tmp_path / "2nd-loop.h").read_text()
    # 17 features, each with a centre and a spread; layers of 16 and 1; four ranges of 4 readings; three limits.
    numbers = 2 * 17 + (17 * 16 + 16) + (16 + 1) + 4 * 4 + 3
    assert f"{4 * numbers:,} bytes of constants, 76 of state" in header
    operations = int(re.search(r"at most (\d+) arithmetic", header)[1])
    assert 2 * (17 * 16 + 16) < operations < 2 * (17 * 16 + 16) + 150
    (tmp_path / "size.c").write_text('#include "2nd-loop.h"\nchar fits[sizeof(loop_2nd_loop_state) == 76 ? 1 : -1];\n')
    subprocess.run([*STRICT, "-fsyntax-only", tmp_path / "size.c"], check=True)
    fast = subprocess.run([*STRICT, "-fsyntax-only", "-ffast-math", tmp_path / "2nd-loop.c"], capture_output=True)
    assert b"The guards need NaN" in fast.stderr


def test_the_table_beside_a_function_block_plays_through_it(tank_run, tmp_path):
    _, table = tiller.export(tank_run, tmp_path / "loop.st")
    block, rows = InText(tmp_path / "loop.st"), np.loadtxt(table, delimiter=",", skiprows=1)
    assert set(rows[:, -1]) == {0, 1, 2} and np.isfinite(rows).all()
    np.testing.assert_allclose([np.append(*block(row[:4])) for row in rows], rows[:, 4:], atol=1e-4)


def test_a_function_block_does_not_wind_up_in_manual(tmp_path):
    """With no move limit and no history, a PID does not see the position in force."""
    actions = {"valve": {"column": "LIC1.OP", "low": 0, "high": 100}}
    task = tank.task(history=1, reward="-abs(target - next(level))", actions=actions)
    config = agents.PIDConfig(horizon=3, new_model=tiller.models.ModelConfig(updates=0))
    log = tank.write(tmp_path / "log.csv", tank.rows(400))
    run = tiller.train(config, data=log, task=task, updates=1, out=tmp_path / "run", **QUIET)
    block, taken = exported(run, tmp_path / "loop.st"), []
    for steps in (12, 60):
        block.reset()
        taken.append([block([48, 52, 10, 50], automatic=step == steps)[0] for step in range(steps + 1)][-1])
    assert taken[0] == taken[1] != 50


@pytest.mark.parametrize(("name", "spelling"), [("loop.c", CFiles), ("loop.st", FunctionBlock)])
def test_source_code_that_acts_otherwise_is_not_written(tank_run, tmp_path, monkeypatch, name, spelling):
    monkeypatch.setitem(spelling.functions, "tanh", "(0.9 * {})")
    with pytest.raises(TillerError, match="differs from the policy"):
        tiller.export(tank_run, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_with_no_compiler_the_c_is_written_and_said_to_be_untried(tank_run, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert len(tiller.export(tank_run, tmp_path / "loop.c")) == 3
    assert "the C itself has not been run" in caplog.text


def test_a_header_in_the_way_is_not_overwritten(tank_run, tmp_path):
    (tmp_path / "loop.h").write_text("mine")
    with pytest.raises(TillerError, match=r"loop\.h exists"):
        tiller.export(tank_run, tmp_path / "loop.c")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


def test_a_policy_too_large_for_a_plc_is_refused(tank_log, tmp_path):
    run = tiller.train(agents.BCConfig(), data=tank_log, task=tank.task(), updates=1, out=tmp_path / "run", **QUIET)
    with pytest.raises(TillerError, match=r"needs 278 KiB.*--agent.hidden 64 64"):
        tiller.export(run, tmp_path / "loop.st")


def test_an_operator_with_no_formula_is_named(tank_log, tmp_path):
    class Sorted(nn.Module):
        def forward(self, x):
            return torch.sort(x).values

    options = {"encoder": lambda spec: Sorted()}
    config = agents.BCConfig(**SMALL)
    run = tiller.train(config, data=tank_log, task=tank.task(), updates=1, out=tmp_path / "run", **options, **QUIET)
    with pytest.raises(TillerError, match="uses the operator 'sort'"):
        tiller.export(run, tmp_path / "loop.c", **options)


def block_with(body):
    return Interpreter(f"""
        FUNCTION_BLOCK f VAR_INPUT x : REAL := 3.0; END_VAR VAR_OUTPUT y : REAL; END_VAR
        VAR i : INT; a : ARRAY[0..1, 0..2] OF REAL := [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]; b : ARRAY[0..3] OF REAL; END_VAR
        {body} END_FUNCTION_BLOCK""")


@pytest.mark.parametrize(
    ("body", "value"),
    [
        ("y := 10.0 - x - 2.0 * -x / 4.0;", 8.5),
        ("y := SEL(TRUE OR FALSE AND FALSE, 1.0, 2.0) + SEL(NOT (x < 4.0), 10.0, 20.0);", 12),
        ("y := LIMIT(0.0, x, 2.0) + a[1, 0]; (* y := 0.0; *)", 6),
        ("y := 16777216.0 + 1.0 - 16777216.0;", 0),
        ("FOR i := 0 TO 2 DO b[i + 1] := b[i] + x; END_FOR; Y := B[3];", 9),
        ("IF x < 1.0 THEN y := 1.0; ELSIF x < 5.0 THEN y := 2.0; ELSE y := 3.0; END_IF;", 2),
    ],
)
def test_the_interpreter_follows_the_standard(body, value):
    assert block_with(body)() == {"y": value}


@pytest.mark.parametrize("body", ["y := x + 1;", "x := 1.0;", "y := TANH(x);", "y := a[0];", "IF x THEN END_IF;"])
def test_the_interpreter_refuses_what_a_strict_compiler_would(body):
    with pytest.raises(TillerError, match="not valid"):
        block_with(body)
