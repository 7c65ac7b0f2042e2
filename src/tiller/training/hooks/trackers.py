"""Copies of a run's metrics and config for TensorBoard, Weights & Biases and MLflow."""

import contextlib
import importlib.util
import json
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

from tiller.core import TillerError, preserve_rng
from tiller.core.messages import how_to_install
from tiller.core.trees import flatten_dotted
from tiller.runs.checkpoints import newest_whole
from tiller.runs.run import Run
from tiller.runs.serialization import read_json, write_json
from tiller.training.hooks.callbacks import Event

_log = logging.getLogger("tiller")
_Send: TypeAlias = Callable[[int, Mapping[str, float]], None]


def require_installed(names: Sequence[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise TillerError(f"The {name} tracker needs an extra. {how_to_install(name)}")


class Trackers:
    """A callback that sends each step once, even where a resumed run takes it again.

    A tracker that fails is reported and left out, since metrics.jsonl holds everything.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._path, self._stack = run, run.path / "trackers.json", contextlib.ExitStack()
        self._memory: dict[str, Any] = read_json(self._path, "sent") if self._path.exists() else {"sent": 0}
        self._open: dict[str, _Send] = {}

    def __enter__(self) -> Self:
        config = {key: value for key, value in self._run.config.items() if key not in ("specs", "format")}
        for name in config["trackers"]:
            with preserve_rng(), self._guard(name):
                self._open[name] = self._stack.enter_context(_OPENERS[name](self._run, config, self._memory))
                write_json(self._path, self._memory)
        return self

    def __exit__(self, *error: Any) -> None:
        with self._guard("a"):
            self._stack.__exit__(*error)

    def __call__(self, event: Event) -> None:
        values = dict(event.metrics)
        if (step := int(values.pop("step"))) > self._memory["sent"]:
            for name, send in list(self._open.items()):
                with self._guard(name):
                    send(step, values)
            self._memory["sent"] = step
            write_json(self._path, self._memory)

    @contextlib.contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._open.pop(name, None)
            _log.warning(f"Training goes on without {name} tracker, which failed: {error}")


@contextlib.contextmanager
def _tensorboard(run: Run, config: Mapping[str, Any], memory: dict[str, Any]) -> Iterator[_Send]:
    from torch.utils.tensorboard import SummaryWriter

    def send(step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    with SummaryWriter(str(run.path / "tensorboard")) as writer:
        # Indented, so that Markdown shows it as it is.
        writer.add_text("config", "    " + json.dumps(config, indent=2).replace("\n", "\n    "), memory["sent"])
        yield send


@contextlib.contextmanager
def _wandb(run: Run, config: Mapping[str, Any], memory: dict[str, Any]) -> Iterator[_Send]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    wandb = importlib.import_module("wandb")
    with wandb.init(
        project=os.environ.get("WANDB_PROJECT", "tiller"),
        id=memory.setdefault("wandb", uuid.uuid4().hex),
        name=run.path.name,
        dir=run.path,
        resume="allow",
        reinit="create_new",
    ) as tracked:
        tracked.config.update(dict(config), allow_val_change=True)
        yield lambda step, values: tracked.log(dict(values), step=step, commit=True)


@contextlib.contextmanager
def _mlflow(run: Run, config: Mapping[str, Any], memory: dict[str, Any]) -> Iterator[_Send]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = importlib.import_module("mlflow")
    client, entities = mlflow.MlflowClient(), importlib.import_module("mlflow.entities")
    if "mlflow" not in memory:
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME", "tiller")
        found = client.get_experiment_by_name(title)
        experiment = found.experiment_id if found else client.create_experiment(title)
        memory["mlflow"] = client.create_run(experiment, run_name=run.path.name).info.run_id
        client.log_batch(
            memory["mlflow"], params=[entities.Param(*map(str, pair)) for pair in flatten_dotted(config).items()]
        )

    def send(step: int, values: Mapping[str, float]) -> None:
        now = int(1000 * time.time())
        client.log_batch(memory["mlflow"], [entities.Metric(*pair, now, step) for pair in values.items()])

    client.update_run(memory["mlflow"], "RUNNING")
    status = "FAILED"
    try:
        yield send
        status = "FINISHED" if newest_whole(run.checkpoints).manifest["finished"] else "KILLED"
    finally:
        client.set_terminated(memory["mlflow"], status)


_OPENERS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}
