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
from tiller.core.specs import describe_spec
from tiller.data import Columns, Dataset
from tiller.data.loading import DataSource
from tiller.envs.episodes import acting
from tiller.estimating.dynamics import Dynamics
from tiller.estimating.evidence import Evidence
from tiller.estimating.fitted_q import fit_q
from tiller.estimating.footing import Footing, Tally, ended_by_the_clock
from tiller.estimating.judging import Findings, judge
from tiller.estimating.results import Estimate, Judgement
from tiller.estimating.rollouts import roll_out
from tiller.estimating.subjects import Subject, as_seen_by, open_subject, read_logs
from tiller.estimating.support import Support
from tiller.reporting import Appraisal
from tiller.tasks import TaskSource
from tiller.training.hardware import use_threads
from tiller.training.reports import add_appraisal
from tiller.training.run import RunSource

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
    agent: type[AgentConfig] | None = None,
    encoder: EncoderFactory | None = None,
) -> Estimate:
    """Judge and rank runs, or policies, by their discounted value from the start states of the logs `data`.

    A value counts `horizon` steps: by default as many as the logs follow. Each of five learned models plays `episodes`
    episodes. `updates` is the budget of each fit, which by default follows the size of the logs.
    `agent` and `encoder` are as for `load_policy`. Each run keeps its result, and shows it in its report.

    The logs are read with `task`, which by default is the runs' own. With a task, the verdict is "cannot tell".
    """
    options = EstimateOptions(gamma=gamma, horizon=horizon, episodes=episodes, updates=updates, seed=seed)
    if not runs:
        raise TillerError("Name at least one run to estimate.")
    subjects = [open_subject(run, number, agent, encoder) for number, run in enumerate(runs, 1)]
    logs = read_logs(data, columns, task, subjects)
    footing = Footing.of(logs, options.gamma, options.horizon)
    views = [as_seen_by(subject, logs) for subject in subjects]
    for warning in logs.warnings if logs.task else dict.fromkeys(each for _, view in views for each in view.warnings):
        _log.warning(warning)

    if cut := int(ended_by_the_clock(logs).sum()):
        _log.warning(f"Terminations pile up at the longest length, so {cut:,} are read as a time limit.")
    if (
        horizon is None
        and gamma**footing.horizon > 0.1
        and logs.lengths.clip(max=footing.horizon).sum() < logs.steps / 2
    ):
        _log.warning(f"Most episodes are cut by step {footing.horizon:,}, so no later one counts. See --horizon.")

    behaviour = Tally.of_logs(logs, footing.horizon).value(footing.weights).interval
    shared = {f"behaviour_{name}": end for name, end in vars(behaviour).items()} | dataclasses.asdict(footing)
    benches, judgements = dict[tuple[str, ...], _Bench](), []
    with preserve_rng(), use_threads(1):
        for subject, (policy, view) in zip(subjects, views, strict=True):
            # Policies that order their columns or number their actions differently cannot share a model.
            key = (view.fingerprint, describe_spec(view.specs.observation), describe_spec(view.specs.action))
            if key not in benches:
                benches[key] = _Bench(view, footing, options)
            judgements.append(judge(subject.name, benches[key].examine(policy), has_task=bool(logs.task)))
            _keep(subject, judgements[-1], logs, behaviour.value, footing)
    ranking = sorted(judgements, key=lambda each: -each.value)
    return Estimate(**vars(ranking[0]), **shared, ranking=ranking)


class _Bench:
    """The fits that depend on the logs alone."""

    def __init__(self, data: Dataset, footing: Footing, options: EstimateOptions) -> None:
        seed_everything(options.seed)
        self._footing, self._options, self._episodes = footing, options, data.episodes
        self._logged, self._evidence = Tally.of_logs(data, footing.horizon), Evidence(data)
        self._support, self._dynamics = Support(self._evidence), Dynamics(self._evidence)
        usual = min(max(data.steps // _STEPS_AN_UPDATE, _FEWEST_UPDATES), _MOST_UPDATES)
        self._check = self._dynamics.fit(options.updates or usual)

    def examine(self, policy: Policy) -> Findings:
        footing, options, plain = self._footing, self._options, np.ones(self._footing.horizon)
        seed_everything(options.seed)  # Again, so that no result depends on which other policies are judged.
        with acting(policy):
            imagined = roll_out(policy, self._dynamics, footing, options.episodes)
        return Findings(
            episodes=self._episodes,
            behaviour=self._logged.value(footing.weights),
            rollouts=imagined.tally.value(footing.weights),
            plain_gain=imagined.tally.value(plain).value - self._logged.value(plain).value,
            dynamics=self._check,
            fitted=fit_q(policy, self._evidence, footing, options.updates or _MOST_UPDATES),
            outside=self._support.share_outside(imagined.visited),
        )


def _keep(subject: Subject, judgement: Judgement, logs: Dataset, behaviour: float, footing: Footing) -> None:
    if subject.run is None:
        return
    appraisal = Appraisal(
        step=subject.step,
        data=logs.source,
        fingerprint=logs.fingerprint,
        behaviour_value=behaviour,
        **dataclasses.asdict(footing),
        **{name: getattr(judgement, name) for name in ("value", "low", "high", "verdict", "warnings")},
    )
    try:
        add_appraisal(subject.run, appraisal)
    except (OSError, TillerError) as error:  # The answer took minutes, and is still good.
        _log.warning(f"The estimate is not in the report of {subject.name}: {error}")
