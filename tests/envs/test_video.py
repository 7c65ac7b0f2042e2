import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import PIL.Image
import PIL.ImageSequence
import pytest
from full_disk import files_limited_to

import tiller
from tiller import TillerError
from tiller.cli import main

CONFIG = tiller.agents.PPOConfig(envs=1, hidden=(4,))


class Dawn(gym.Env):
    """Three steps, in a picture of odd size that grows brighter by 60 each step."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space, action_space = gym.spaces.Box(0, 3, (1,)), gym.spaces.Discrete(2)

    def __init__(self, render_mode="rgb_array"):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 1.0, self.time == 3, False, {}

    def render(self):
        return np.full((15, 21, 3), 60 * self.time, np.uint8)


def brightness(path):
    if path.suffix == ".gif":
        with PIL.Image.open(path) as film:
            return [np.mean(frame.convert("RGB")) for frame in PIL.ImageSequence.Iterator(film)]
    _, *frames = imageio_ffmpeg.read_frames(str(path))
    return [np.frombuffer(frame, np.uint8).mean() for frame in frames]


@pytest.mark.parametrize("kind", ["gif", "mp4"])
def test_a_film_holds_every_frame_of_the_episode(tmp_path, kind):
    run = tiller.train(CONFIG, env=Dawn, env_steps=2, eval_episodes=1, video=kind, out=tmp_path / "run")
    tiller.eval(run, env=Dawn, episodes=1, video=(path := tmp_path / f"-a; b.{kind}"))
    for film in (path, run.path / "videos" / f"000000002.{kind}"):
        assert brightness(film) == pytest.approx([0, 60, 120, 180], abs=4)
    with pytest.raises(TillerError, match="nothing is overwritten"):
        tiller.eval(run, env=Dawn, video=path)


@pytest.mark.parametrize("kind", ["gif", "mp4"])
def test_a_film_that_the_disk_cannot_hold_is_named_and_not_left_in_part(tmp_path, kind):
    policy, path = tiller.nn.RandomPolicy(tiller.envs.specs_from_env(Dawn)), tmp_path / f"film.{kind}"
    with pytest.raises(OSError) as failure, files_limited_to(100):
        tiller.eval(policy, env=Dawn, episodes=1, video=path)
    assert failure.value.filename == str(path) and not list(tmp_path.iterdir())


def test_what_cannot_be_filmed_is_refused_before_training(tmp_path):
    with pytest.raises(TillerError, match="needs RGB frames"):
        tiller.train(CONFIG, env=lambda: Dawn(None), env_steps=2, video="gif", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_command_films_a_registered_environment(tmp_path, capsys):
    options = tiller.EnvOptions(max_episode_steps=2)
    run = tiller.train(CONFIG, env="CartPole-v1", env_options=options, env_steps=2, eval_episodes=0, out=tmp_path / "a")
    main(["eval", str(run.path), "--episodes", "1", "--video", str(tmp_path / "pole.mp4")])
    assert len(brightness(tmp_path / "pole.mp4")) == 3
    with pytest.raises(SystemExit):
        main(["eval", str(run.path), "--video", str(tmp_path / "pole.avi")])
    assert "must end in .mp4 or .gif" in capsys.readouterr().err
