import errno
import itertools
import os

import pytest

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
        assert str(out) in message or "Cannot save the run" in message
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
