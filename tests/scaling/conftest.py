import pytest

from harness.scaling import NODES


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(*NODES)
