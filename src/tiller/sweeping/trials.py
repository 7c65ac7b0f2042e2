"""Running one trial, in a process of its own."""

import contextlib
import logging
import multiprocessing
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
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
    waiting, running = [(trial, 0) for trial in trials], dict[Any, tuple[Any, Connection, Trial, int]]()
    (out / "logs").mkdir(exist_ok=True)
    context = _process_context()
    try:
        while waiting or running:
            while waiting and len(running) < processes:
                trial, tries = waiting.pop(0)
                theirs, ours = context.Pipe(duplex=False)
                with theirs:
                    (child := context.Process(target=_child, args=(trial, out, theirs))).start()
                running[child.sentinel] = child, ours, trial, tries
            child, pipe, trial, tries = running.pop(wait(list(running))[0])
            child.join()
            pipe.close()
            if not child.exitcode:
                yield trial, None
            elif child.exitcode != _HOPELESS and tries < retries:
                waiting.insert(0, (trial, tries + 1))
            else:
                yield trial, _cause(child.exitcode, _log_file(trial, out))
    finally:
        for _, pipe, *_ in running.values():
            pipe.close()
        for child, *_ in running.values():
            child.join()


def _process_context() -> Any:
    if sys.platform != "linux":  # Apple's frameworks, which mps runs on, do not survive a fork.
        return multiprocessing.get_context("spawn")
    # Forked from a server that has only imported torch, which spares each trial seconds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    return context


def _stop_when_closed(pipe: Connection) -> None:
    """Save a checkpoint and end once the sweep stops or dies. On Windows, a signal from outside is a hard kill."""
    with contextlib.suppress(EOFError, OSError):
        pipe.recv()
    signal.raise_signal(signal.SIGTERM)


def _child(trial: Trial, out: Path, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The sweep passes Ctrl-C on, once.
    threading.Thread(target=_stop_when_closed, args=(pipe,), daemon=True).start()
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
