import dataclasses

import numpy as np
import pytest
import tank
import torch

import tiller
from tiller.core import Decision
from tiller.core.batch_requests import ScenarioSampling
from tiller.models import ModelConfig
from tiller.models.fitting import fit_simulator
from tiller.models.scenarios import ScenarioSampler

REWARD = "-abs(target - next(level)) - price * abs(valve - prev(prev(valve))) + (5 if next(mode) == 'auto' else 0)"


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    table = [[*row, at % 7] for at, row in enumerate(tank.rows(400))]
    log = tank.write(tmp_path_factory.mktemp("log") / "log.csv", table, [*tank.HEADER, "Price"])
    task = tank.task(
        reward=REWARD, limits=["level + price <= 55", "valve >= 45"], signals={"mode": "LIC1.MODE", "price": "Price"}
    )
    torch.manual_seed(0)
    return fit_simulator(tiller.load_dataset(log, task=task), ModelConfig(members=2, history=3, filters=2, updates=3))


class Moves:
    def __init__(self, moves):
        self.moves = moves

    def initial_state(self, batch):
        return 0

    def act(self, step, state):
        return Decision(action=self.moves[:, state], state=state + 1)


def test_the_memory_holds_differences_from_the_newest_value_and_grows_row_by_row(fit):
    values, dynamics = fit.steps.rows[:, 0].tolist(), fit.simulator.dynamics
    averages = np.array([values[0]] * 2)
    for value in values[:58]:  # Row 57 is the newest that has left a history of three at row 60.
        averages += (value - averages) / [3, 9]
    memory = fit.memories[torch.tensor(0)]
    for row in fit.steps.rows[1:61]:
        memory = dynamics.remember(memory, row)
    expected = [values[60], *(np.array([values[59], values[58], *averages]) - values[60])]
    assert memory[0].tolist() == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(fit.memories[torch.tensor(60)], memory)


def test_the_logged_actions_give_the_log_back_with_its_rewards_and_limits(fit):
    data, starts = fit.steps.data, torch.tensor([10, 20, 90, 200])  # These cross the cuts and a change of mode.
    scenarios = ScenarioSampler(fit.simulator, data, ScenarioSampling(batch_size=4, length=45)).at(starts + 1)
    steps = starts.numpy()[:, None] + np.arange(45)
    episodes = fit.simulator.play(Moves(torch.from_numpy(data.actions[steps] - data.actions[steps - 1])), scenarios)
    assert episodes.reward.numpy() == pytest.approx(data.rewards[steps], abs=1e-3)
    assert episodes.excess.numpy() == pytest.approx(data.limit_excess[steps], abs=1e-3)


def test_members_disagree_about_moves_unlike_any_in_the_log(fit):
    scenarios = ScenarioSampler(fit.simulator, fit.steps.data, ScenarioSampling(batch_size=8, length=12)).sample()
    swings = torch.tensor([1.0, -1, -1, 1] * 3).expand(8, 12)[..., None]
    calm, wild = (fit.simulator.disagreement(fit.simulator.play(Moves(size * swings), scenarios)) for size in (0, 40))
    assert calm < 0.1 and wild > 1


def test_signals_leave_the_fingerprint_of_earlier_runs_as_it_was(fit):
    data = fit.steps.data
    assert data.signals is not None and dataclasses.replace(data, signals=None).fingerprint == data.fingerprint
