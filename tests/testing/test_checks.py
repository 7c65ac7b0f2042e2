"""Each check must fail an agent that has the fault it looks for."""

import dataclasses
import os

import numpy as np
import pytest
import torch

from tiller import TillerError, testing
from tiller.agents import IQLConfig
from tiller.core import Decision, settings
from tiller.testing.problems import Investment, random_log

SOUND = {"hidden": (32, 32), "batch_size": 64, "learning_rate": 3e-3, "tau": 0.1, "reward_scaling": "none"}
BOTH = ["continuous", "discrete"]


def broken(damage):
    """IQL, with the settings that pass every check, after `damage(agent, setup)`."""

    @settings
    class BrokenConfig(IQLConfig):
        def build(self, setup):
            agent = IQLConfig.build(self, setup)
            damage(agent, setup)
            return agent

    return BrokenConfig(**SOUND)


def misreading(**fields):
    """An agent that sees each named field of a batch as `fields[name](batch)`."""

    def damage(agent, setup):
        update = agent.update
        agent.update = lambda batch: update(dataclasses.replace(batch, **{k: f(batch) for k, f in fields.items()}))

    return broken(damage)


@pytest.mark.parametrize("actions", BOTH)
def test_an_agent_blind_to_the_observation_fails(actions):
    blind = misreading(observation=lambda batch: batch.observation.roll(1, 0))
    with pytest.raises(AssertionError, match=f"BrokenConfig, with {actions} actions, did not learn"):
        testing.check_learning(blind, updates=100, actions=[actions])


@pytest.mark.parametrize("actions", BOTH)
def test_a_policy_that_answers_in_network_units_fails(actions):
    def damage(agent, setup):
        agent.policy.scale_action.inverse = lambda scaled: scaled

    with pytest.raises(AssertionError, match="environment's units"):
        testing.check_learning(broken(damage), updates=2, actions=[actions])


@pytest.mark.parametrize("actions", BOTH)
def test_taking_truncation_for_termination_fails(actions, monkeypatch):
    # A batch does not flag time limits, so the fault goes in where it usually arises: done = terminated or truncated.
    def every_end_is_terminal(env):
        log = random_log(env)
        return dataclasses.replace(log, terminated=np.ones_like(log.terminated))

    monkeypatch.setattr("tiller.testing.trials.random_log", every_end_is_terminal)
    with pytest.raises(AssertionError, match="take truncation for termination"):
        testing.check_time_limits(IQLConfig(**SOUND), updates=300, actions=[actions])


@pytest.mark.parametrize("actions", BOTH)
def test_taking_termination_for_truncation_fails(actions):
    endless = misreading(discount=lambda batch: torch.full_like(batch.discount, 0.99))
    with pytest.raises(AssertionError, match="take termination for truncation"):
        testing.check_time_limits(endless, updates=300, actions=[actions])


def test_unseeded_randomness_fails():
    noisy = misreading(reward=lambda batch: batch.reward + int.from_bytes(os.urandom(4)) / 2**32)
    with pytest.raises(AssertionError, match="does not repeat itself"):
        testing.check_agent(noisy, updates=5)


def test_a_fixed_seed_fails():
    @settings
    class FixedConfig(IQLConfig):
        def build(self, setup):
            torch.manual_seed(0)
            return IQLConfig.build(self, setup)

    with pytest.raises(AssertionError, match="ignores the seed"):
        testing.check_seeding(FixedConfig(**SOUND), updates=5)


def test_statistics_kept_outside_buffers_fail():
    def damage(agent, setup):
        act, offset = agent.policy.act, 0.1 if setup.statistics else 0.0
        agent.policy.act = lambda *args, **kwargs: Decision(action=act(*args, **kwargs).action + offset, state={})

    with pytest.raises(AssertionError, match="acts differently once loaded"):
        testing.check_saving(broken(damage), updates=2, actions=["continuous"])


@pytest.mark.parametrize("part", ["optimizer", "scheduler", "target_critic"])
def test_a_part_left_out_of_the_state_fails(part):
    with pytest.raises(AssertionError, match="does not carry on identically"):
        testing.check_saving(broken(lambda agent, setup: agent.parts.parts.pop(part)), updates=2)


def test_checks_leave_the_config_and_the_generator_alone():
    build, state = IQLConfig.build, torch.get_rng_state()
    testing.check_saving(IQLConfig(**SOUND), updates=2, actions=["discrete"])
    assert IQLConfig.build is build
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("options", [{}, {"updates": 1, "actions": ()}, {"updates": 1, "actions": "discrete"}])
def test_options_that_would_check_nothing_are_refused(options):
    with pytest.raises(TillerError, match=r"budget|actions must be"):
        testing.check_agent(IQLConfig(), **options)


def test_the_time_limit_hides_the_payment_in_four_episodes_of_five():
    log = random_log(Investment("continuous"))
    cut, paid = (~log.terminated).sum(), (log.lengths == 2).sum()
    assert cut / (cut + paid) == pytest.approx(0.8, abs=0.03)
    assert log.has_final_observation.all()
