import json

import numpy as np

from tiller import Columns, load_dataset
from tiller.data import from_steps


def test_the_fingerprint_follows_the_content_alone():
    def fingerprint(**changes):
        steps = {"observations": np.arange(6.0).reshape(3, 2), "actions": [0, 1, 0], "rewards": [1.0, 2, 3]}
        return from_steps(**steps | changes).fingerprint

    assert fingerprint() == fingerprint(observations=np.asfortranarray([[0.0, 1], [2, 3], [4, 5]]), source="other")
    changes = [
        {},
        {"rewards": [1.0, 2, 4]},
        {"actions": [1, 1, 0]},
        {"terminated": [0, 0, 1]},
        {"truncated": [1, 0, 0]},
    ]
    assert len({fingerprint(**change) for change in changes}) == len(changes)


def test_the_source_and_columns_read_the_same_data_again(tmp_path):
    (tmp_path / "log.csv").write_text("temp_b,temp_a,valve,profit,done\n1,2,0.5,3,0\n4,5,0.25,6,1\n")
    data = load_dataset(tmp_path / "log.csv", columns=Columns(observation=("temp*",), action=("v*",), reward="profit"))
    record = json.loads(json.dumps(data.columns))
    assert record == {"observation": ["temp_b", "temp_a"], "action": ["valve"], "reward": "profit"}
    assert load_dataset(data.source, columns=Columns(**record)).fingerprint == data.fingerprint
