import errno
import os
import signal
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tiller
from tiller import TillerError
from tiller.agents import BCConfig
from tiller.data import from_steps

CONFIG = BCConfig(hidden=(4,), batch_size=2)
DATA = from_steps([[1.0], [2.0]], [-0.5, 0.5], [0, 1], [0, 1])


def train(out, **given):
    return tiller.train(CONFIG, **{"data": DATA, "updates": 8, "out": out, "progress": False} | given)


def weights(run):
    return load_file(run.checkpoints[-1] / "agent.safetensors")


def paying(*rewards):
    """An environment of one-step episodes, which pay these in turn."""
    left = iter(rewards)

    class Paying(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, 3, (1,)), gym.spaces.Box(-1, 1)

        def reset(self, *, seed=None, options=None):
            return np.float32([1]), {}

        def step(self, action):
            return np.float32([1]), next(left), True, False, {}

    return {"env": Paying, "eval_every": 1, "eval_episodes": 1}


def test_the_best_checkpoint_is_kept_beside_the_newest(tmp_path):
    run = train(tmp_path, **paying(1, 5, 2, 5, 0, 0, 0, 0), checkpoint_every=1, keep_checkpoints=2)
    assert [int(path.name) for path in run.checkpoints] == [2, 7, 8] and run.best == run.checkpoints[0]
    best = tiller.load_policy(tmp_path / "checkpoints" / "best").state_dict()
    torch.testing.assert_close(dict(best), load_file(run.best / "policy.safetensors"))


@pytest.mark.parametrize(("rule", "last"), [({"patience": 2}, 5), ({"stop_return": 3}, 3)])
def test_early_stopping(tmp_path, caplog, rule, last):
    run = train(tmp_path, **paying(1, 0, 3, 3, 2, 9, 9, 9), **rule)
    assert run.metrics[-1]["step"] == int(run.checkpoints[-1].name) == last
    assert tiller.resume(run).metrics[-1]["step"] == last and "has finished" in caplog.text


def test_a_callback_sees_every_row_and_can_end_the_run(tmp_path):
    seen = []
    run = train(tmp_path, callbacks=[lambda event: seen.append(event.metrics) or event.metrics["step"] == 3])
    assert seen == run.metrics and int(run.checkpoints[-1].name) == 3


def test_ctrl_c_saves_a_checkpoint_before_it_takes_effect(tmp_path):
    def press(event):
        if event.metrics["step"] == 3:
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "cut", callbacks=[press], checkpoint_every=100)
    finally:
        signal.signal(signal.SIGINT, before)
    run = tiller.Run(tmp_path / "cut")
    assert [int(path.name) for path in run.checkpoints] == [3]
    torch.testing.assert_close(
        weights(tiller.resume(run, data=DATA)), weights(train(tmp_path / "whole")), rtol=0, atol=0
    )


def test_a_running_command_holds_the_lock_and_checkpoints_on_sigterm(tmp_path):
    flags = "train sac --env Pendulum-v1 --env-steps 100000 --agent.hidden 4 --eval-episodes 0 --out"
    metrics = tmp_path / "metrics.jsonl"
    with subprocess.Popen([sys.executable, "-m", "tiller", *flags.split(), tmp_path], stderr=subprocess.PIPE) as child:
        try:
            while not (metrics.exists() and metrics.stat().st_size):
                assert child.poll() is None
                time.sleep(0.05)
            with pytest.raises(TillerError, match="Another process is training"):
                tiller.resume(tmp_path)
        finally:
            child.terminate()
        said = child.communicate()[1].decode()
    assert child.returncode == 128 + signal.SIGTERM and f"tiller resume {tmp_path}" in said
    stopped_at = int(tiller.Run(tmp_path).checkpoints[-1].name)
    assert tiller.resume(tmp_path, env_steps=stopped_at + 1).metrics[-1]["step"] == stopped_at + 1


@pytest.mark.parametrize("syncs_left", range(1, 7))
def test_a_disk_that_fills_during_a_save_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch, syncs_left):
    left, sync = iter(range(syncs_left - 1)), os.fsync

    def fill(event):
        def failing(descriptor):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            sync(descriptor)

        if event.metrics["step"] == 4:
            monkeypatch.setattr(os, "fsync", failing)

    with pytest.raises(TillerError, match=r"No space left.*000000002 is whole"):
        train(tmp_path / "cut", checkpoint_every=2, callbacks=[fill])
    monkeypatch.undo()
    assert [path.name for path in (tmp_path / "cut" / "checkpoints").iterdir()] == ["000000002"]
    resumed = tiller.resume(tmp_path / "cut", data=DATA)
    torch.testing.assert_close(weights(resumed), weights(train(tmp_path / "whole")), rtol=0, atol=0)
