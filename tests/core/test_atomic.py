import os

import pytest

from tiller import TillerError
from tiller.core.atomic import atomic_output, write_atomic


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    write_atomic(path := tmp_path / "file", b"old")
    with pytest.raises(ZeroDivisionError), atomic_output(path, overwrite=True) as partial:
        partial.write_bytes(b"new")
        raise ZeroDivisionError
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("file", b"old")]


def test_a_file_that_appears_meanwhile_is_not_overwritten(tmp_path):
    with pytest.raises(TillerError, match="already in use"), atomic_output(path := tmp_path / "file") as partial:
        partial.write_bytes(b"ours")
        path.write_bytes(b"theirs")
    assert path.read_bytes() == b"theirs"


def test_a_link_is_replaced_and_not_written_through(tmp_path):
    (other := tmp_path / "other").write_bytes(b"kept")
    (link := tmp_path / "link").symlink_to(other)
    write_atomic(link, b"new")
    assert (other.read_bytes(), link.read_bytes()) == (b"kept", b"new")


def test_an_output_is_synced_before_it_gets_its_name_and_its_folder_after(tmp_path, monkeypatch):
    synced, path = [], tmp_path / "policy.onnx"
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, path.exists())))
    write_atomic(path, b"new")
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
