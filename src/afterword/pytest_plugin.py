"""pytest fixtures, available wherever afterword is installed."""

from collections.abc import Callable

import pytest


@pytest.fixture
def assert_conforms() -> Callable[..., None]:
    """Provide `afterword.conformance.assert_conforms`, imported only by tests that ask for it."""
    from afterword.conformance import assert_conforms

    return assert_conforms
