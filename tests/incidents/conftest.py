import pytest

from tests.incidents.records import staged


@pytest.fixture(scope="session")
def incidents(tmp_path_factory):
    return staged(tmp_path_factory)
