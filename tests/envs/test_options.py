import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from tiller import EnvOptions, TillerError
from tiller.envs import with_options


class Clock(gym.Env):
    """Shows the time in one reused buffer, pays it, and ends at 5. Action 1 is legal only before time 2."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"
    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        time=spaces.Box(0, 9, (1,)),
        colour=spaces.Box(0, 255, (8, 8, 3), np.uint8),
        grey=spaces.Box(0, 255, (8, 9), np.uint8),
        action_mask=spaces.MultiBinary(2),
    )

    def reset(self, *, seed=None, options=None):
        self.time, self.buffer = 0, self.observation_space.sample()
        return self.show(), {}

    def show(self):
        for key in ("time", "colour", "grey"):
            self.buffer[key][:] = self.time
        self.buffer["action_mask"][:] = [1, self.time < 2]
        return self.buffer

    def step(self, action):
        self.time += 1
        return self.show(), float(self.time), self.time == 5, False, {}

    def render(self):
        frame = np.zeros((40, 60, 3), np.uint8)
        frame[:20, :, 0], frame[..., 2] = 200, self.time
        return frame


def started(**options):
    env = with_options(Clock, EnvOptions(**options))()
    return env, *env.reset()


def test_no_options_leave_an_id_as_it_is():
    assert with_options("CartPole-v1", EnvOptions()) == with_options("CartPole-v1", None) == "CartPole-v1"


def test_frame_skip_sums_rewards_and_stops_at_the_end():
    env, *_ = started(frame_skip=3)
    assert [env.step(0)[1:4] for _ in range(2)] == [(6, False, False), (9, True, False)]


def test_frame_skip_does_not_repeat_an_action_that_has_become_illegal():
    env, *_ = started(frame_skip=3)
    assert env.step(1)[1] == 1 + 2


def test_frames_stack_oldest_first_and_images_along_their_channels():
    env, first, _ = started(frame_stack=3, frame_skip=2)
    assert first["time"].tolist() == [[0], [0], [0]]
    env.step(0)
    seen = env.step(0)[0]
    assert seen in env.observation_space
    assert seen["time"].tolist() == [[0], [2], [4]]
    assert (seen["colour"].shape, seen["grey"].shape) == ((8, 8, 9), (8, 9, 3))
    assert seen["colour"][1, 1].tolist() == [0, 0, 0, 2, 2, 2, 4, 4, 4]
    assert seen["grey"][1, 1].tolist() == [0, 2, 4]
    assert env.reset()[0]["time"].tolist() == [[0], [0], [0]]


def test_pixels_replace_the_state_and_keep_its_mask():
    env, _, info = started(pixels=8, frame_skip=2)
    assert info["action_mask"].tolist() == [1, 1]
    picture, *_, info = env.step(0)
    assert picture in env.observation_space
    assert picture.shape == (8, 8, 3)
    assert [picture[0, 7].tolist(), picture[7, 0].tolist()] == [[200, 0, 2], [0, 0, 2]]
    assert info["action_mask"].tolist() == [1, 0]


def test_pixels_need_an_environment_that_draws():
    with pytest.raises(TillerError, match="rgb_array"):
        with_options(lambda: gym.make("CartPole-v1"), EnvOptions(pixels=8))()


def test_the_step_cap_truncates_and_counts_the_agents_steps():
    env, *_ = started(frame_skip=2, max_episode_steps=2)
    assert [env.step(0)[1:4] for _ in range(2)] == [(3, False, False), (7, False, True)]
