import dataclasses
from typing import ClassVar

import pytest

from tiller import TillerError, preset
from tiller.core import Count, Positive, Share, settings


@settings
class Config:
    hidden: tuple[Count, ...] = (8,)
    rate: Positive = 0.1
    gamma: Share = 0.9

    presets: ClassVar = {"slow": {"rate": 0.001, "gamma": 0.5}}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gama": 1}, "'gama' is not a setting of Config. Did you mean 'gamma'"),
        ({"x": 1}, "hidden, rate, gamma"),
        ({"rate": 0}, "Config.rate = 0"),
        ({"rate": float("inf")}, "Config.rate = inf"),
        ({"gamma": 1.5}, "Config.gamma = 1.5"),
        ({"hidden": (8, 2.5)}, "Config.hidden = 2.5"),
    ],
)
def test_a_bad_setting_is_named(values, message):
    with pytest.raises(TillerError, match=message):
        Config(**values)


def test_settings_are_frozen_and_a_changed_copy_is_checked():
    config = Config(hidden=[4, 4])
    assert config.hidden == (4, 4)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.rate = 1
    with pytest.raises(TillerError, match="rate"):
        dataclasses.replace(config, rate=-1)


def test_changes_go_on_top_of_a_preset():
    assert preset(Config, "slow", gamma=1) == Config(rate=0.001, gamma=1)
    with pytest.raises(TillerError, match="Did you mean 'slow'"):
        preset(Config, "slw")
