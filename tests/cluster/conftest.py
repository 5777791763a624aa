import pytest

from tests.rigs.cluster import NEEDS


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "cluster":
            item.add_marker(pytest.mark.needs(*NEEDS))
