import pytest

from tests.rigs.cluster import Cluster


@pytest.fixture(scope="session")
def cluster():
    with Cluster(2) as cluster:
        yield cluster
