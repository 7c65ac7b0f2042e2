import logging
import warnings

from tiller.core.messages import log_once, warn_once


def test_warn_once_per_message_and_blames_the_caller():
    with warnings.catch_warnings(record=True, action="always") as caught:
        for message in ("first warning", "second warning", "first warning"):
            warn_once(message, FutureWarning)
    assert [str(each.message) for each in caught] == ["first warning", "second warning"]
    assert (caught[0].category, caught[0].filename) == (FutureWarning, __file__)


def test_log_once_does_not_count_a_call_that_was_filtered_out(caplog):
    with caplog.at_level(logging.ERROR, "tiller"):
        log_once("100% done")
    with caplog.at_level(logging.INFO, "tiller"):
        log_once("100% done")
        log_once("100% done")
    assert caplog.record_tuples == [("tiller", logging.INFO, "100% done")]
    assert caplog.records[0].pathname == __file__
