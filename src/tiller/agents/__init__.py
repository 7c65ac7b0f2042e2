"""The built-in algorithms, one a file. Each is used through its config."""

from tiller.agents.bc import BCConfig
from tiller.agents.dt import DTConfig
from tiller.agents.iql import IQLConfig
from tiller.core import AgentConfig

CONFIGS: dict[str, type[AgentConfig]] = {"bc": BCConfig, "dt": DTConfig, "iql": IQLConfig}
"""Each config by the name that the command and a checkpoint use for it."""

__all__ = ["CONFIGS", "BCConfig", "DTConfig", "IQLConfig"]
