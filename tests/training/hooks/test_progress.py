import contextlib
import os
import types

import pytest

from tiller.training.hooks import progress


@pytest.fixture
def play(monkeypatch):
    """Shows 2,000 updates at 100 a second, on a clock of its own."""
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    phase = types.SimpleNamespace(unit="updates", budget=2000, done=0)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: phase.done / 100))

    def play(shown=True):
        with progress.Progress(shown) as display:
            for done in (500, 1000, 1500, 2000):
                phase.done = done
                display.show(phase)

    return play


def test_plain_lines_off_a_terminal(play, capsys):
    play()
    lines = "1,000/2,000 updates, 100.0 a second, 0:00:10 left\n2,000/2,000 updates, 100.0 a second, 0:00:00 left\n"
    assert tuple(capsys.readouterr()) == ("", lines)


def test_nothing_when_hidden(play, capsys):
    play(shown=False)
    assert tuple(capsys.readouterr()) == ("", "")


def test_a_bar_redrawn_in_place_on_a_terminal(play):
    screen, terminal = pytest.importorskip("pty").openpty()
    with os.fdopen(terminal, "w", encoding="utf-8") as stream, contextlib.redirect_stderr(stream):
        play()
    drawn = b""
    with contextlib.suppress(OSError):  # How Linux reports that the other end has closed.
        while chunk := os.read(screen, 4096):
            drawn += chunk
    os.close(screen)
    text = drawn.decode()
    assert "━" in text and "500/2,000 updates, 100.0 a second, 0:00:15 left" in text
    assert text.count("\n") == 1
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l"), "the cursor must be shown again"
