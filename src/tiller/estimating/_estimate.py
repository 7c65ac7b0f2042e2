"""`estimate`: fit to the logs once, then judge each policy."""

import dataclasses
import logging
from typing import Annotated

import numpy as np
import pydantic

from tiller.core import (
    AgentConfig,
    Count,
    EncoderFactory,
    Policy,
    PositiveShare,
    TillerError,
    preserve_rng,
    seed_everything,
    settings,
)
from tiller.core.runtime.devices import use_threads
from tiller.core.specs import describe_spec
from tiller.data import Columns, Dataset
from tiller.data.diagnostics import looks_shuffled
from tiller.data.io.load import DataSource
from tiller.data.outliers import without_outliers
from tiller.envs.episodes import acting
from tiller.estimating.fqe import fit_q
from tiller.estimating.inputs import Candidate, as_seen_by, open_candidate, read_logs
from tiller.estimating.model_rollouts import roll_out
from tiller.estimating.results import Estimate, Judgement
from tiller.estimating.support import Support
from tiller.estimating.transitions import Transitions
from tiller.estimating.value import Discounting, ReturnTable
from tiller.estimating.verdict import Findings, judge
from tiller.models import ModelConfig
from tiller.models.fitting import fit_simulator
from tiller.reporting import StoredEstimate
from tiller.runs._report import store_estimate
from tiller.runs.run import RunSource
from tiller.tasks import TaskSource

_log = logging.getLogger("tiller")
_FEWEST_UPDATES, _MOST_UPDATES, _STEPS_AN_UPDATE = 2000, 10_000, 16


@settings
class EstimateOptions:
    gamma: PositiveShare
    horizon: Count | None
    episodes: Annotated[int, pydantic.Field(ge=10)]
    updates: Count | None
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**32)]


def estimate(
    *runs: RunSource | Policy,
    data: DataSource,
    columns: Columns | None = None,
    task: TaskSource | None = None,
    gamma: float = 0.99,
    horizon: int | None = None,
    episodes: int = 200,
    updates: int | None = None,
    seed: int = 0,
    keep_outliers: bool = False,
    agent: type[AgentConfig] | None = None,
    encoder: EncoderFactory | None = None,
) -> Estimate:
    """Judge and rank runs, or policies, by their discounted value from the start states of the logs `data`.

    A value counts `horizon` steps: by default as many as the logs follow. Each of five learned models plays `episodes`
    episodes. `updates` is the budget of each fit, which by default follows the size of the logs.
    `agent` and `encoder` are as for `load_policy`. Each run keeps its result, and shows it in its report.

    The logs are read with `task`, which by default is the runs' own. With a task, the verdict is "cannot tell".
    `keep_outliers` is as for `train`.
    """
    options = EstimateOptions(gamma=gamma, horizon=horizon, episodes=episodes, updates=updates, seed=seed)
    if not runs:
        raise TillerError("Name at least one run to estimate.")
    candidates = [open_candidate(run, number, agent, encoder) for number, run in enumerate(runs, 1)]
    readings = read_logs(data, columns, task, candidates)
    readings = readings if keep_outliers else list(map(without_outliers, readings))
    logs = readings[0]
    if horizon is None and looks_shuffled(logs):
        raise TillerError(
            f"The rows of {logs.source} seem to be shuffled, so they show no return to compare with. Put them back in"
            " order. If each row really is a whole episode, give --horizon 1."
        )
    discounting = Discounting.of(logs, options.gamma, options.horizon)
    views = list(map(as_seen_by, candidates, readings))
    if len({frozenset(each.parts.get("observation", ())) for each in readings}) > 1:
        _log.warning(
            "These runs observe different columns, and each is judged in a model of its own ones. The value of a run"
            " that leaves out something that matters is less sure than its interval says."
        )
    for warning in logs.warnings if logs.task else dict.fromkeys(each for _, view in views for each in view.warnings):
        _log.warning(warning)

    if (
        horizon is None
        and gamma**discounting.horizon > 0.1
        and logs.lengths.clip(max=discounting.horizon).sum() < logs.steps / 2
    ):
        _log.warning(f"Most episodes are cut by step {discounting.horizon:,}, so no later one counts. See --horizon.")

    behaviour = ReturnTable.of_logs(logs, discounting.horizon).value(discounting.weights).interval
    shared = {f"behaviour_{name}": end for name, end in vars(behaviour).items()} | dataclasses.asdict(discounting)
    benches, judgements = dict[tuple[str, ...], _FittedModels](), []
    with preserve_rng(), use_threads(1):
        for candidate, reading, (policy, view) in zip(candidates, readings, views, strict=True):
            # Policies that order their columns or number their actions differently cannot share a model.
            key = (view.fingerprint, describe_spec(view.specs.observation), describe_spec(view.specs.action))
            if key not in benches:
                benches[key] = _FittedModels(view, discounting, options)
            judgements.append(judge(candidate.name, benches[key].examine(policy), has_task=bool(logs.task)))
            _keep(candidate, judgements[-1], reading, behaviour.value, discounting)
    ranking = sorted(judgements, key=lambda each: -each.value)
    return Estimate(**vars(ranking[0]), **shared, ranking=ranking)


class _FittedModels:
    """The fits that depend on the logs alone."""

    def __init__(self, data: Dataset, discounting: Discounting, options: EstimateOptions) -> None:
        seed_everything(options.seed)
        self._discounting, self._options, self._episodes = discounting, options, data.episodes
        self._logged = ReturnTable.of_logs(data, discounting.horizon)
        usual = min(max(data.steps // _STEPS_AN_UPDATE, _FEWEST_UPDATES), _MOST_UPDATES)
        fit = fit_simulator(data, ModelConfig(fit_horizon=1, updates=options.updates or usual))
        self._transitions, self._support, self._check = Transitions(fit), Support(fit), fit.diagnostics

    def examine(self, policy: Policy) -> Findings:
        discounting, options, plain = self._discounting, self._options, np.ones(self._discounting.horizon)
        seed_everything(options.seed)  # Again, so that no result depends on which other policies are judged.
        with acting(policy):
            imagined = roll_out(policy, self._transitions, discounting, options.episodes)
        return Findings(
            episodes=self._episodes,
            behaviour=self._logged.value(discounting.weights),
            rollouts=imagined.table.value(discounting.weights),
            plain_gain=imagined.table.value(plain).value - self._logged.value(plain).value,
            dynamics=self._check,
            fitted=fit_q(policy, self._transitions, discounting, options.updates or _MOST_UPDATES),
            outside=self._support.share_outside(imagined.visited),
        )


def _keep(
    candidate: Candidate, judgement: Judgement, logs: Dataset, behaviour: float, discounting: Discounting
) -> None:
    if candidate.run is None:
        return
    appraisal = StoredEstimate(
        step=candidate.step,
        data=logs.source,
        fingerprint=logs.fingerprint,
        behaviour_value=behaviour,
        **dataclasses.asdict(discounting),
        **{name: getattr(judgement, name) for name in ("value", "low", "high", "verdict", "warnings")},
    )
    try:
        store_estimate(candidate.run, appraisal)
    except (OSError, TillerError) as error:  # The answer took minutes, and is still good.
        _log.warning(f"The estimate is not in the report of {candidate.name}: {error}")
