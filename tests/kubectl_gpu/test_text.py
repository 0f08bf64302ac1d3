"""Terminal output."""

import contextlib
import io

from kubectl_gpu import text


def test_what_the_terminal_cannot_show_is_escaped():
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    with contextlib.redirect_stdout(terminal):
        text.say("Zoë")
    terminal.seek(0)
    assert terminal.read() == "Zo\\xeb\n"
