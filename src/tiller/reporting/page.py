"""The report's page. It has no script and loads nothing, and all text from a run is escaped."""

from collections.abc import Iterable, Sequence
from html import escape

import numpy as np

from tiller.reporting.charts import chart, number
from tiller.reporting.groups import RunSummary, StoredEstimate, group_by_settings, group_curve, summarise

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f3c8d", "#444444")
_RETURNS = {"mean_return": "Evaluation return", "collected_return": "Return while collecting"}
_UNPLOTTED = {"step", "updates", "env_steps", "seconds", "std_return", *_RETURNS}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 1080px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; overflow-wrap: anywhere } h2 { font-size: 1.15em; margin-top: 1.6em } p { color: #555 }
table { border-collapse: collapse } th { text-align: left }
td, th { padding: .3em 1.2em .3em 0; border-bottom: 1px solid #ddd; overflow-wrap: break-word; max-width: 28em }
i { display: inline-block; width: .8em; height: .8em; margin-right: .5em; border-radius: 2px }
section { display: grid; gap: 1em; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)) }
section.large { grid-template-columns: repeat(auto-fit, minmax(440px, 1fr)) }
figure { margin: 0 } figcaption { font-weight: 600 } text { font-size: 12px; fill: #555 }
polyline { fill: none; stroke-width: 2 } .grid { stroke: #e8e8e8 } .mark { stroke: #666; stroke-dasharray: 6 4 }
"""


def render_page(trials: Sequence[RunSummary]) -> str:
    """One page about `trials`, where those with equal settings are seeds of one group."""
    groups = group_by_settings(trials)
    colours = [COLOURS[i % len(COLOURS)] for i in range(len(groups))]
    labels = [
        f'<i style="background:{colour}"></i>{escape(_label(g))}' for colour, g in zip(colours, groups, strict=True)
    ]
    logged = sorted({trial.logged_return for trial in trials if trial.logged_return is not None})

    def charts(titles: dict[str, str], marks: Sequence[float], size: tuple[int, int]) -> list[str]:
        drawn = []
        for metric, title in titles.items():
            found = zip(colours, (group_curve(group, metric) for group in groups), strict=True)
            if curves := [(colour, curve) for colour, curve in found if curve]:
                drawn.append(chart(title, curves, marks, size))
        return drawn

    names = dict.fromkeys(name for trial in trials for row in trial.metrics for name in row)
    returns = charts(_RETURNS, logged, (520, 300) if _RETURNS.keys() <= names.keys() else (1040, 340))
    others = charts({name: name for name in names if name not in _UNPLOTTED}, (), (350, 210))
    title = escape(trials[0].name if len(trials) == 1 else f"{len(trials)} runs")
    header = ["Group", "Agent", "Seeds", "Final return", "95% interval", "The logs' return"]
    body = [
        f"<h1>{title}</h1>",
        table(header, ([label, *_outcome(group)] for label, group in zip(labels, groups, strict=True))),
        "<p>Figures and lines are interquartile means over seeds, and bands are 95% bootstrap intervals, which are"
        " too narrow below about five seeds. A step is an update from the logs, or a step in the environment.</p>",
        f'<section class="large">{"".join(returns)}</section>' if returns else "<p>No episode was scored.</p>",
        *(
            f"<h2>The controller of {escape(each.name)}</h2>" + table([], (map(escape, fact) for fact in each.facts))
            for each in trials
            if each.facts
        ),
        _estimates(trials),
        _settings(groups, labels),
        f"<h2>Training</h2><section>{''.join(others)}</section>",
        "<h2>Runs</h2>" + table(["Run", "Seed", "Step", "Seconds", "Final return", "Best return"], map(_run, trials)),
    ]
    return document(title, body)


def document(title: str, body: Sequence[str]) -> str:
    """A whole page. `title` and `body` are markup already."""
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        '<meta name="viewport" content="width=device-width">'
        f"<title>Tiller: {title}</title><style>{_STYLE}</style>\n" + "\n".join(body) + "\n</html>\n"
    )


def _label(group: Sequence[RunSummary]) -> str:
    return group[0].name if len(group) == 1 else f"{group[0].name} and {len(group) - 1} more"


def _outcome(group: Sequence[RunSummary]) -> list[str]:
    finals = [scores[-1] for _, scores in (trial.series("mean_return") for trial in group) if len(scores)]
    middle, low, high = [number(each[0]) for each in summarise(np.array([finals]))] if finals else [""] * 3
    logged = "" if group[0].logged_return is None else number(group[0].logged_return)
    interval = f"{low} to {high}" if len(finals) > 1 else ""
    return [escape(str(group[0].settings["agent"])), str(len(group)), middle, interval, logged]


def _run(trial: RunSummary) -> list[str]:
    last, scores = trial.metrics[-1] if trial.metrics else {}, trial.series("mean_return")[1]
    figures = [last.get("step", 0), last.get("seconds", 0), *([scores[-1], scores.max()] if len(scores) else [])]
    return [escape(trial.name), escape(str(trial.seed)), *map(number, figures)]


def _estimates(trials: Sequence[RunSummary]) -> str:
    """One ranking for each choice of logs, discount and horizon, since other values do not compare."""
    rankings: dict[tuple[str, float, int], list[tuple[str, StoredEstimate]]] = {}
    for trial in trials:
        for each in trial.appraisals:
            rankings.setdefault((each.fingerprint, each.gamma, each.horizon), []).append((trial.name, each))
    parts = ["<h2>Estimated from logs</h2>"] if rankings else []
    for found in rankings.values():
        found.sort(key=lambda pair: -pair[1].value)
        first = found[0][1]
        rows = (
            [
                *(escape(name), f"{each.step:,}", number(each.value), f"{number(each.low)} to {number(each.high)}"),
                *(escape(each.verdict), "<br>".join(map(escape, each.warnings))),
            ]
            for name, each in found
        )
        parts += [
            f"<p>From {escape(first.data)}, over {first.horizon:,} steps with discount {first.gamma:g}."
            f" The logged behaviour's value is {number(first.behaviour_value)}.</p>",
            table(["Run", "Step", "Value", "90% interval", "Against the logs", "Warnings"], rows),
        ]
    return "".join(parts)


def _settings(groups: Sequence[Sequence[RunSummary]], labels: Sequence[str]) -> str:
    each = [group[0].settings for group in groups]
    rows = {name: [str(one.get(name, "")) for one in each] for one in each for name in one}
    differing = [map(escape, [name, *values]) for name, values in rows.items() if len(set(values)) > 1]
    shared = [map(escape, [name, values[0]]) for name, values in rows.items() if len(set(values)) == 1]
    opening = f"<h2>Settings that differ</h2>{table(['Setting', *labels], differing)}" if differing else ""
    summary = "Settings in common" if differing else "Settings"
    return f"{opening}<p></p><details><summary>{summary}</summary>{table(['Setting', 'Value'], shared)}</details>"


def table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """Cells are markup already."""
    lines = ["".join(f"<th>{cell}</th>" for cell in header), *("".join(f"<td>{c}</td>" for c in row) for row in rows)]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
