"""Each limit is met at its real value where that is cheap, and at a lowered one otherwise."""

import base64
import gzip
import json
import pickle
import time
import zipfile

import h5py
import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tiller import TillerError, load_dataset
from tiller.data.io import limits

STEP = {"obs": 0, "action": 0, "reward": 0}
TABLE = "obs,action,reward\n" + "0,0,0\n" * 200_000


def refused(log, message):
    started = time.process_time()
    with pytest.raises(TillerError, match=message):
        load_dataset(log)
    assert time.process_time() - started < 5


def nested(depth, wrap):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


def test_columns(tmp_path):
    names = [f"obs_{at}" for at in range(50_001)]
    (tmp_path / "log.csv").write_text(",".join([*names, "action", "reward"]))
    (tmp_path / "log.jsonl").write_text(json.dumps(dict.fromkeys(names, 0)))
    for name in ("log.csv", "log.jsonl"):
        refused(tmp_path / name, "over 50,000 columns")


def test_a_wide_table_is_within_the_limits(tmp_path):
    names = [*(f"obs_{at}" for at in range(1000)), "action", "reward"]
    (tmp_path / "log.csv").write_text(",".join(names) + "\n" + ",".join(map(str, range(1002))))
    assert load_dataset(tmp_path / "log.csv").observations.tolist() == [list(range(1000))]


@pytest.mark.parametrize("wrap", [lambda value: [value], lambda value: {"inner": value}], ids=["lists", "structs"])
def test_nesting(tmp_path, wrap):
    (path := tmp_path / "log.jsonl").write_text(json.dumps(STEP | {"obs": nested(8, wrap)}))
    assert load_dataset(path).steps == 1
    path.write_text(json.dumps(STEP | {"obs": nested(17, wrap)}))
    refused(path, "nested over 16 levels")


def test_nesting_beyond_what_json_can_parse(tmp_path):
    (path := tmp_path / "log.jsonl").write_text('{"obs": ' + "[" * 200_000 + "]" * 200_000 + "}")
    refused(path, "line 1 is nested over 16 levels")


def test_labels():
    labels = [f"item{at}" for at in range(10_001)]
    refused({"obs": np.zeros(10_001), "action": labels, "reward": np.zeros(10_001)}, "over 10,000 different labels")


@pytest.mark.parametrize("start", ["", "obs,action,reward\n" + "0,0,0\n" * 60], ids=["header", "row"])
def test_the_length_of_a_csv_row(tmp_path, start):
    (path := tmp_path / "log.csv").write_text(start + "0" * 9 * 2**20 + ",0,0\n")
    refused(path, "a row of over 4 MiB")


def test_the_length_of_a_json_line(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "JSON_LINE_BYTES", 2**20)
    (path := tmp_path / "log.jsonl").write_text(json.dumps(STEP | {"note": "x" * 2**20}))
    refused(path, "line 1 is over 1 MiB")


@pytest.mark.parametrize("name", ["log.csv.gz", "log.zip", "log.npz"])
def test_unpacked_size(tmp_path, monkeypatch, name):
    path = tmp_path / name
    if name == "log.npz":
        np.savez_compressed(path, **dict.fromkeys(STEP, np.zeros(200_000)))
    elif name == "log.zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("log.csv", TABLE)
    else:
        path.write_bytes(gzip.compress(TABLE.encode()))
    assert load_dataset(path).steps == 200_000
    monkeypatch.setattr(limits, "ALWAYS_ADMITTED_BYTES", 2**20)
    refused(path, "unpacks to over 250 times its size")


def test_the_size_of_a_packed_column(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PACKED_CELL_BYTES", 2**20)
    cell = base64.b64encode(lz4.frame.compress(pickle.dumps(np.zeros((1, 2**19))))).decode()
    (path := tmp_path / "log.json").write_text(json.dumps({"type": "SampleBatch", "obs": cell}))
    refused(path, "a packed column unpacks to over")


def test_an_hdf5_file_that_was_laid_out_but_never_filled(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        for name in ("observations", "actions", "rewards", "terminals"):
            file.create_dataset(name, (10**11,), np.float32, chunks=(1000,))
    refused(tmp_path / "log.h5", "declares 1,600,000 MB in a file of")


def test_the_declared_size_of_a_parquet_file(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_ADMITTED_BYTES", 2**20)
    table = pa.table(dict.fromkeys(STEP, np.zeros(4_000_000, np.int8)))
    pq.write_table(table, tmp_path / "log.parquet", row_group_size=2**22, max_rows_per_page=2**22)
    refused(tmp_path / "log.parquet", "past the limit of 2,000 times its size")


def test_a_log_larger_than_memory_is_sent_to_convert(tmp_path, monkeypatch):
    (tmp_path / "log.csv").write_text(TABLE)
    monkeypatch.setattr("os.sysconf", lambda name: 1000, raising=False)
    refused(tmp_path / "log.csv", "of memory.*tiller convert PATH --to NAME.tiller")
