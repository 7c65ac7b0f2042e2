import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tiller.core.errors import TillerError
from tiller.core.runtime.mode import current_mode, execution_mode


def test_modes_nest_and_a_decorator_can_be_reused():
    query = execution_mode("eval")(current_mode)
    with execution_mode("rollout"):
        assert [query(), current_mode(), query()] == ["eval", "rollout", "eval"]
    assert current_mode() == "other"


def test_an_exception_propagates_and_the_mode_is_restored():
    with pytest.raises(KeyError), execution_mode("replay"):
        raise KeyError
    assert current_mode() == "other"


def test_threads_do_not_see_each_others_mode():
    barrier = threading.Barrier(2, timeout=10)

    def work(name):
        with execution_mode(name):
            barrier.wait()
            seen = current_mode()
            barrier.wait()
        return seen

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, ["eval", "pretrain"])) == ["eval", "pretrain"]


def test_an_unknown_mode_is_refused():
    with pytest.raises(TillerError, match="'train'"), execution_mode("train"):
        pass
