from pathlib import Path

import public_api


def test_the_public_names_signatures_and_flags_are_those_promised():
    promised = set(Path(__file__).with_name("public_api.txt").read_text(encoding="utf-8").splitlines())
    now = set(public_api.snapshot())
    assert not promised - now, "A program written against a release may rely on these."
    assert not now - promised, "If we will keep these for ever: python scripts/public_api.py > tests/public_api.txt"
