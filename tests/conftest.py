import contextlib
import signal
import textwrap

import psutil
import pytest

from tests.faults import Marked


def pytest_configure():
    # A shell's background job ignores SIGINT, and the programs that the tests interrupt would inherit that.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def marked():
    """Pass `**marked.variables` to a command, and `marked.alive()` lists what is left of it."""
    processes = Marked()
    yield processes
    for process in processes.alive():
        with contextlib.suppress(psutil.Error):
            process.kill()


@pytest.fixture
def write(tmp_path):
    """Writes a file below the test's folder."""

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    return write
