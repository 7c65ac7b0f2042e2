"""Running one trial, in a process of its own."""

import contextlib
import logging
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import tomli_w

from tiller.core import NonFiniteError, TillerError
from tiller.runs.registry import named_config
from tiller.sweeping.plans import Trial
from tiller.training import resume, train

_HOPELESS = 2
Outcome = tuple[Trial, str | None]
"""A trial, and why it failed if it did."""


def run_trial(trial: Trial, folder: Path, **given: Any) -> None:
    """Train into `folder`, or carry on from what an earlier try left there."""
    kind = named_config(trial.agent)
    if (folder / "config.json").exists():
        resume(folder, agent=kind, env=trial.config.get("env"))
        return
    shutil.rmtree(folder, ignore_errors=True)  # Without a config, a try has saved nothing.
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "trial.toml")).write_text(tomli_w.dumps({"threads": 1} | trial.config), encoding="utf-8")
        train(kind(), config=file, seed=trial.seed, out=folder, **given)


def run_locally(trials: Sequence[Trial], out: Path, processes: int, retries: int) -> Iterator[Outcome]:
    """A try that crashes or is killed goes on from its checkpoint. A mistake in the input or a NaN would only recur."""
    waiting, running = [(trial, 0) for trial in trials], dict[Any, tuple[Any, Trial, int]]()
    (out / "logs").mkdir(exist_ok=True)
    # Forked from a server that has only imported torch, which spares each trial seconds.
    context: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    try:
        while waiting or running:
            while waiting and len(running) < processes:
                trial, tries = waiting.pop(0)
                (child := context.Process(target=_child, args=(trial, out))).start()
                running[child.sentinel] = child, trial, tries
            child, trial, tries = running.pop(wait(list(running))[0])
            child.join()
            if not child.exitcode:
                yield trial, None
            elif child.exitcode != _HOPELESS and tries < retries:
                waiting.insert(0, (trial, tries + 1))
            else:
                yield trial, _cause(child.exitcode, _log_file(trial, out))
    finally:
        for child, *_ in running.values():
            child.terminate()  # It saves a checkpoint first.
        for child, *_ in running.values():
            child.join()


def _child(trial: Trial, out: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The sweep passes Ctrl-C on, once.
    log = _log_file(trial, out).open("a", buffering=1, encoding="utf-8")
    with log, contextlib.redirect_stderr(log), contextlib.redirect_stdout(log):
        logging.basicConfig(stream=log, format="%(levelname)s: %(message)s", force=True)
        try:
            run_trial(trial, out / trial.name)
        except (TillerError, NonFiniteError) as error:
            print(" ".join(str(error).split()))
            sys.exit(_HOPELESS)
        except Exception:
            traceback.print_exc()
            sys.exit(1)


def _log_file(trial: Trial, out: Path) -> Path:
    return out / "logs" / f"{trial.name}.txt"


def _cause(status: int, log: Path) -> str:
    if status < 0:
        return f"It was killed by {signal.Signals(-status).name}."
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines() if log.exists() else []
    return lines[-1] if lines else 'It did not start. A script must call sweep under `if __name__ == "__main__":`.'
