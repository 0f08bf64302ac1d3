import pytest
from structlog.testing import capture_logs

from tests.support.life import Life
from tests.support.stage import Stage


@pytest.fixture
def logs():
    with capture_logs() as lines:
        yield lines


@pytest.fixture
def stage(logs):
    """A test that expects an error in the log has to take it out."""
    stage = Stage()
    yield stage
    stage.close()
    assert [line for line in logs if line["log_level"] == "error"] == []


@pytest.fixture
def life(stage):
    return Life(stage)
