import errno
import itertools
import os

import pytest
from tiny_runs import CASES, QUIET

import tiller
from tiller import TillerError

LOG = "episode,obs_speed,obs_load,action,reward\n1,1,0,0.5,1\n1,0,1,-1.5,2\n2,1,3,1,7\n"


def train(folder, out="run"):
    config = tiller.agents.BCConfig(hidden=(4,), batch_size=2)
    return tiller.train(config, data=folder / "log.csv", updates=1, out=folder / out, progress=False)


def test_a_disk_that_fills_at_any_write_leaves_a_folder_that_can_be_finished(tmp_path, monkeypatch):
    (tmp_path / "log.csv").write_text(LOG)
    whole, sync = train(tmp_path).checkpoints[-1] / "policy.safetensors", os.fsync
    for allowed in itertools.count():
        calls, out = itertools.count(), tmp_path / str(allowed)

        def failing(descriptor, calls=calls, allowed=allowed):
            if next(calls) >= allowed:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            sync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing)
            try:
                train(tmp_path, out)
                break
            except (OSError, TillerError) as error:
                message = str(error)
        assert str(out) in message
        run = tiller.resume(out, progress=False) if (out / "config.json").exists() else train(tmp_path, out)
        assert (run.checkpoints[-1] / "policy.safetensors").read_bytes() == whole.read_bytes()
        assert (out / "report.html").exists()
    assert allowed > 10


def test_a_folder_with_the_users_own_config_is_not_taken_for_a_failed_start(tmp_path):
    (tmp_path / "log.csv").write_text(LOG)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.toml").write_text("seed = 1")
    with pytest.raises(TillerError, match="already in use"):
        train(tmp_path)


def test_headers_that_changed_places_are_refused_on_resume(tmp_path):
    (tmp_path / "log.csv").write_text(LOG)
    run = train(tmp_path)
    (tmp_path / "log.csv").write_text(LOG.replace("obs_speed,obs_load", "obs_load,obs_speed"))
    with pytest.raises(TillerError, match="other headers: obs_load, obs_speed"):
        tiller.resume(run, updates=2)


def test_a_kill_once_the_replay_is_mapped_leaves_a_folder_that_train_takes(tmp_path, monkeypatch):
    config, given = CASES["td3"]
    given = given | QUIET | {"env_steps": 3, "out": tmp_path}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("tiller.training._train.locked", lambda path: 1 / 0)
        tiller.train(config, **given)
    assert [each.name for each in tmp_path.iterdir()] == ["replay"]
    (own := tmp_path / "replay" / "notes.txt").touch()
    with pytest.raises(TillerError, match="already in use"):
        tiller.train(config, **given)
    own.unlink()
    assert tiller.train(config, **given).metrics[-1]["step"] == 3


def test_a_kill_before_a_longer_runs_report_does_not_leave_the_old_one(tmp_path):
    (tmp_path / "log.csv").write_text(LOG)
    old = (page := train(tmp_path).path / "report.html").read_text()
    tiller.resume(page.parent, updates=3, progress=False)
    new = page.read_text()
    page.write_text(old)
    tiller.resume(page.parent, progress=False)
    assert page.read_text() == new != old
