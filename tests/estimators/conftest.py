import pytest


@pytest.fixture(scope="module")
def release_programs():
    """These modules share their compiled programs."""
