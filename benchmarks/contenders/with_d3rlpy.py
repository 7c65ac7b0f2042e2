"""d3rlpy, timed as a bare loop of `sample` and `update`."""

import contextlib
import functools
import io
from typing import Any

from contenders import acting, calls, logged

with contextlib.redirect_stderr(io.StringIO()):
    import d3rlpy


@functools.cache
def buffer() -> Any:
    with contextlib.redirect_stdout(io.StringIO()):
        return d3rlpy.dataset.MDPDataset(**logged())


def built(config: Any) -> Any:
    algorithm = config.create()
    algorithm.build_with_dataset(buffer())
    return algorithm


def learning(config: Any, budget: int) -> float:
    algorithm = built(config)
    return calls(lambda: algorithm.update(buffer().sample_transition_batch(256)), budget)


def transformer() -> Any:
    narrow = d3rlpy.models.VectorEncoderFactory([128], exclude_last_activation=True)
    clipped = d3rlpy.optimizers.AdamWFactory(weight_decay=1e-4, clip_grad_norm=0.25)
    return built(d3rlpy.algos.DecisionTransformerConfig(encoder_factory=narrow, optim_factory=clipped))


iql = functools.partial(learning, d3rlpy.algos.IQLConfig())
_SMALL = {
    f"{part}_encoder_factory": d3rlpy.models.VectorEncoderFactory([64, 64]) for part in ("actor", "critic", "value")
}
small_iql = functools.partial(learning, d3rlpy.algos.IQLConfig(**_SMALL))
td3bc = functools.partial(learning, d3rlpy.algos.TD3PlusBCConfig())
cql = functools.partial(learning, d3rlpy.algos.CQLConfig(alpha_learning_rate=0))  # A fixed penalty, as in Tiller.


def dt(budget: int) -> float:
    algorithm = transformer()
    return calls(lambda: algorithm.update(buffer().sample_trajectory_batch(64, 20)), budget)


def dt_action(budget: int) -> float:
    return acting(transformer().as_stateful_wrapper(100.0).predict, budget)


def transitions(budget: int) -> float:
    return calls(lambda: buffer().sample_transition_batch(256), budget)


def windows(budget: int) -> float:
    return calls(lambda: buffer().sample_trajectory_batch(64, 20), budget)
