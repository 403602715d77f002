import pytest

from tests.oauth.parties import Issuer, Protected


@pytest.fixture
def issuer(cleanup):
    return cleanup.enter_context(Issuer())


@pytest.fixture
def server(issuer, cleanup):
    return cleanup.enter_context(Protected(issuer))
