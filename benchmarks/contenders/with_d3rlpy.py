"""d3rlpy, timed as a bare loop of `sample` and `update`."""

import contextlib
import functools
import io
from typing import Any

from contenders import Timer, acting, calls, logged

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


def learning(config: Any, count: int) -> Timer:
    algorithm = built(config)
    return calls(lambda: algorithm.update(buffer().sample_transition_batch(256)), count)


def transformer() -> Any:
    narrow = d3rlpy.models.VectorEncoderFactory([128], exclude_last_activation=True)
    clipped = d3rlpy.optimizers.AdamWFactory(weight_decay=1e-4, clip_grad_norm=0.25)
    return built(d3rlpy.algos.DecisionTransformerConfig(encoder_factory=narrow, optim_factory=clipped))


iql = functools.partial(learning, d3rlpy.algos.IQLConfig(), 60)
td3bc = functools.partial(learning, d3rlpy.algos.TD3PlusBCConfig(), 60)
cql = functools.partial(learning, d3rlpy.algos.CQLConfig(alpha_learning_rate=0), 8)  # A fixed penalty, as in Tiller.


def dt() -> Timer:
    algorithm = transformer()
    return calls(lambda: algorithm.update(buffer().sample_trajectory_batch(64, 20)), 4)


def dt_action() -> Timer:
    return acting(transformer().as_stateful_wrapper(100.0).predict)


def transitions() -> Timer:
    return calls(lambda: buffer().sample_transition_batch(256), 50)


def windows() -> Timer:
    return calls(lambda: buffer().sample_trajectory_batch(64, 20), 50)
