import pytest

from tiller import agents
from tiller.testing import check_agent

SMALL = {"hidden": (32, 32), "batch_size": 64, "learning_rate": 3e-3}
# With one head, a transformer this small is slow to find that the return and the observation interact.
TINY_TRANSFORMER = {"width": 32, "layers": 1, "heads": 4, "context": 2, "batch_size": 128, "learning_rate": 5e-3}

# Each agent's config, and the keywords for check_agent.
AGENTS = {
    "bc": (agents.BCConfig(**SMALL, best_fraction=0.2), {"updates": 150}),
    "dt": (agents.DTConfig(**TINY_TRANSFORMER, dropout=0.02), {"updates": 400}),
    "iql": (agents.IQLConfig(**SMALL, tau=0.1, reward_scaling="none"), {"updates": 300}),
}


@pytest.mark.parametrize("name", agents.CONFIGS)
def test_built_in_agent_conforms(name):
    config, options = AGENTS[name]
    assert type(config) is agents.CONFIGS[name]
    check_agent(config, **options)
