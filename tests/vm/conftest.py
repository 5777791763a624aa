import pytest

from tests.rigs.vm import NEEDS


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "vm":
            item.add_marker(pytest.mark.needs(*NEEDS))
            # The first test also builds the image, and emulation is slow on a busy machine.
            item.add_marker(pytest.mark.timeout(1200))
