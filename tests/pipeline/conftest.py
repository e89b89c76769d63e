import pytest

import shardscope
from tests.support import wait_until


@pytest.fixture
def logged(caplog, monkeypatch):
    """Waits for a log line. Lines that come once for a rank need a dataset name of the test's own."""
    monkeypatch.setenv("SHARDSCOPE_LOG_LEVEL", "debug")

    def logged(text):
        shardscope.stats()
        return wait_until(lambda: caplog.text.count(text), timeout=10)

    return logged
