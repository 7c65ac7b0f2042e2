"""From the estimators' answers to warnings and a verdict."""

from collections.abc import Iterator
from dataclasses import dataclass

from tiller.estimating.confidence import ValueWithMargin
from tiller.estimating.fqe import Fitted
from tiller.estimating.results import Judgement, Verdict
from tiller.models.fitting import FitDiagnostics

_MOST_OUTSIDE, _MOST_OVERFIT, _FEW_EPISODES, _SLIGHT, _ROUNDING = 0.25, 2.0, 20, 0.05, 1e-6
_SHARED_ERROR = 0.05
_UNSEEN = 1e-4  # A smaller share of a value may not show in the five digits that are printed.
_VERDICTS: dict[int, Verdict] = {1: "better", -1: "worse", 0: "cannot tell"}
_PLANT_LOG = (
    "These estimators are not reliable on a plant's log, with its dead time and its feedback, so there is no verdict."
    " Do not choose a controller by this value alone."
)


@dataclass(frozen=True, kw_only=True)
class Findings:
    """All that was measured of one policy, and of the logs with the same discount and horizon."""

    episodes: int
    behaviour: ValueWithMargin
    rollouts: ValueWithMargin
    plain_gain: float
    """How much more than the logs it earns in the rollouts, without the discount."""
    dynamics: FitDiagnostics
    fitted: Fitted | None
    outside: float


def judge(name: str, found: Findings, *, has_task: bool = False) -> Judgement:
    """The value is that of the rollouts, which serve every policy alike. Fitted Q can only widen its interval."""
    rollouts, fitted, behaviour = found.rollouts, found.fitted, found.behaviour
    warnings = [*_doubts(found), *[_PLANT_LOG] * has_task]
    # The members' spread leaves out the error that they share, which grows as a policy moves away from the logs.
    below = above = rollouts.margin + _SHARED_ERROR * abs(rollouts.value - behaviour.value)
    trusted = not warnings
    if fitted is not None:
        warnings += _faults(fitted.check, "Fitted Q evaluation")
        gap = fitted.value.minus(rollouts)
        if gap.sign:
            below, above = max(below, -gap.value), max(above, gap.value)
            if abs(gap.value) > max(_SLIGHT * abs(rollouts.value - behaviour.value), _UNSEEN * abs(rollouts.value)):
                warnings.append(
                    f"The estimators disagree: rollouts give {rollouts.value:,.5g}, and fitted Q evaluation"
                    f" {fitted.value.value:,.5g}. The interval is widened to hold both."
                )

    facing_the_logs = ValueWithMargin(rollouts.value, below if rollouts.value > behaviour.value else above)
    gain = facing_the_logs.minus(behaviour)
    sign = gain.sign if trusted and abs(gain.value) > _ROUNDING * abs(behaviour.value) else 0
    if sign * found.plain_gain < 0:
        warnings.append(
            f"The discount decides: by discounted value the policy is {_VERDICTS[sign]} than the logs, but by plain"
            f" return it seems {_VERDICTS[-sign]}. If late rewards matter, raise --gamma. If not, lower --horizon."
        )
        sign = 0
    return Judgement(
        run=name,
        value=rollouts.value,
        low=rollouts.value - below,
        high=rollouts.value + above,
        verdict=_VERDICTS[sign],
        rollouts=rollouts.interval,
        fitted_q=fitted.value.interval if fitted else None,
        outside_support=found.outside,
        warnings=warnings,
    )


def _doubts(found: Findings) -> Iterator[str]:
    """Each of these rules out a verdict."""
    if found.episodes < _FEW_EPISODES:
        yield f"The logs have {found.episodes} episodes, and a verdict needs {_FEW_EPISODES} to check the fits with."
    if found.outside > _MOST_OUTSIDE:
        yield (
            f"The policy leaves the logs' support: {found.outside:.0%} of its steps are unlike any that were logged, so"
            " its value is a guess."
        )
    yield from _faults(found.dynamics, "The dynamics model")


def _faults(check: FitDiagnostics, fit: str) -> Iterator[str]:
    if not check.converged:
        yield f"{fit} has not converged, and may need more --updates."
    if check.overfit > _MOST_OVERFIT:
        yield f"{fit} errs {check.overfit:.1f} times as much on held-out episodes as expected, so it needs more logs."
