import pytest

from tests.oauth.parties import Issuer, Protected
from tests.store.databases import each_database, postgres

__all__ = ["each_database", "postgres"]


@pytest.fixture
def issuer(cleanup):
    return cleanup.enter_context(Issuer())


@pytest.fixture
def server(issuer, cleanup):
    return cleanup.enter_context(Protected(issuer))
