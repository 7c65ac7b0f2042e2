"""What was logged is read back from each tracker's store, in local modes that call no host."""

import importlib.util
import json
import shutil
import signal
import struct

import pytest

import tiller
from tiller import TillerError
from tiller.training.hooks import trackers

DATA = tiller.data.from_steps([[1.0], [2.0]], [-0.5, 0.5], [0, 1], [0, 1])


def train(out, tracker, **given):
    config = tiller.agents.BCConfig(hidden=(4,), batch_size=2)
    return tiller.train(config, data=DATA, updates=4, checkpoint_every=2, trackers=[tracker], out=out, **given)


@pytest.fixture
def resumed(tmp_path, monkeypatch, caplog):
    """Gives a run that took steps 3 and 4 twice, and its loss by step."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'mlflow.db'}")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.chdir(tmp_path)

    def resumed(tracker):
        run = train(tmp_path / "run", tracker)
        shutil.rmtree(run.checkpoints[-1])
        tiller.resume(run, data=DATA, updates=6)
        assert "goes on without" not in caplog.text and [row["step"] for row in run.metrics] == [1, 2, 3, 4, 5, 6]
        return run

    return resumed


def assert_logged_once(found, run):
    assert [step for step, _ in found] == [1, 2, 3, 4, 5, 6]
    # A larger budget stretches the schedule, so the second pass over step 4 differs from the one that was sent.
    assert [found[i][1] for i in (0, 1, 4, 5)] == pytest.approx([run.metrics[i]["loss"] for i in (0, 1, 4, 5)])


def test_tensorboard(resumed):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = resumed("tensorboard")
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert_logged_once([(event.step, event.value) for event in events.Scalars("loss")], run)
    config = json.loads(events.Tensors("config/text_summary")[0].tensor_proto.string_val[0])
    assert config["settings"]["batch_size"] == 2


def test_mlflow(resumed):
    run = resumed("mlflow")
    client = importlib.import_module("mlflow").MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("tiller").experiment_id])
    assert_logged_once(
        [(each.step, each.value) for each in client.get_metric_history(tracked.info.run_id, "loss")], run
    )
    assert (tracked.data.params["settings.batch_size"], tracked.info.status) == ("2", "FINISHED")


def test_wandb(resumed):
    run = resumed("wandb")
    importlib.import_module("wandb").teardown()
    records = [record for path in sorted(run.path.rglob("*.wandb")) for record in wandb_records(path)]

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    rows = [values(record.history.item) for record in records if record.HasField("history")]
    assert_logged_once([(row["_step"], row["loss"]) for row in rows], run)
    config = values(item for record in records for item in record.config.update)
    assert config["settings"]["batch_size"] == 2


def wandb_records(path):
    """W&B has no offline reader in Python. Its file is a 7-byte header and a LevelDB log of its own protobufs."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = path.read_bytes(), 7, b""
    while at < len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(pending)
            pending = b""
        if (room := -at % 32768) < 7:
            at += room


def test_a_tracker_that_fails_does_not_end_the_run(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(trackers._OPENERS, "mlflow", lambda *given: 1 / 0)
    assert train(tmp_path, "mlflow").metrics[-1]["step"] == 4
    assert "without mlflow tracker, which failed: division by zero" in caplog.text


def test_a_missing_extra_gives_its_install_line(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(TillerError, match=r"pip install '\.\[wandb\]'"):
        train(tmp_path / "run", "wandb")


@pytest.mark.usefixtures("resumed")
def test_mlflow_does_not_show_an_interrupted_run_as_finished(tmp_path, request):
    # A shell starts its background jobs with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "run", "mlflow", callbacks=[lambda event: signal.raise_signal(signal.SIGINT)])
    client = importlib.import_module("mlflow").MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("tiller").experiment_id])
    assert tracked.info.status == "KILLED"
