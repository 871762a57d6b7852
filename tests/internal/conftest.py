import pytest


@pytest.fixture
def strict_promotion():
    """These tests call below the public calls, which are what relaxes the promotion rules."""
