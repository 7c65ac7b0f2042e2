import json
import os

import gymnasium as gym
import numpy as np
import PIL.Image
import pytest

import tiller
from tiller.cli import main

SHAPE = tiller.nn.WorldModelShape(recurrent=8, latents=2, classes=2, width=8, channels=2, bins=15)


class Sunrise(gym.Env):
    """A grey picture that brightens by a tenth of its range in each of four steps."""

    observation_space, action_space = gym.spaces.Box(0, 255, (8, 8, 1), np.uint8), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((8, 8, 1), np.uint8), {}

    def step(self, action):
        self.time += 1
        return np.full((8, 8, 1), 25 * self.time, np.uint8), 2.0, self.time == 4, False, {}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sunrise")
    log = tiller.collect("random", env=Sunrise, episodes=3, to=folder / "log-v0")
    config = tiller.agents.DreamerConfig(model=SHAPE, batch_size=4, length=5, horizon=2, learning_rate=0.02)
    return tiller.train(config, data=log, updates=130, out=folder / "run", threads=1, progress=False), log


def test_errors_by_horizon_end_with_the_episodes_and_frames_are_drawn(trained, tmp_path):
    found = tiller.imagine(trained[0], env=Sunrise, episodes=2, context=2, picture=tmp_path / "frames.png")
    assert found.windows == [2, 2, 2]
    assert found.unchanged_error == pytest.approx([25 / 255, 50 / 255, 75 / 255])
    assert found.observation_error[-1] < found.unchanged_error[-1] / 2
    assert max(found.reward_error) < 0.5
    sheet = np.array(PIL.Image.open(tmp_path / "frames.png"))
    assert sheet.shape == (2 * 2 * 68, 5 * 68, 3)
    assert sheet[34, 34::68, 0].tolist() == [0, 25, 50, 75, 100]
    assert sheet[68, 34::68, 1].tolist() == [255, 255, 0, 0, 0]


def test_the_command_predicts_logs(trained, capsys):
    run, log = map(os.fspath, trained)
    main(["imagine", run, "--data", log, "--context", "1", "--horizon", "2", "--json"])
    assert json.loads(capsys.readouterr().out)["windows"] == [9, 9]
    main(["imagine", run, "--data", log, "--context", "4"])
    assert capsys.readouterr().out.splitlines()[-1].split()[::2] == ["1", "0.0980", "3"]


def test_what_cannot_be_predicted_is_refused(trained, tmp_path):
    run, log = trained
    with pytest.raises(tiller.TillerError, match="Lower --context"):
        tiller.imagine(run, data=log, context=5)
    with pytest.raises(tiller.TillerError, match="nothing is overwritten"):
        tiller.imagine(run, data=log, picture=run.path / "config.json")
    clone = tiller.train(tiller.agents.BCConfig(hidden=(4,)), data=log, updates=1, out=tmp_path, progress=False)
    with pytest.raises(tiller.TillerError, match="no world model"):
        tiller.imagine(clone, data=log)


@pytest.mark.parametrize("name", ["frames.jpg", "missing/frames.png"])
def test_a_picture_that_cannot_be_written_is_refused_at_once(trained, tmp_path, name):
    with pytest.raises(tiller.TillerError, match="in a folder that exists"):
        tiller.imagine(trained[0], data=trained[1], picture=tmp_path / name)
