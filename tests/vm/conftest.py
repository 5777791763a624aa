import pytest

from tests.rigs.vm import NEEDS


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "vm":
            item.add_marker(pytest.mark.needs(*NEEDS))
            # The first test also builds the image, and emulation is slow on a busy machine.
            item.add_marker(pytest.mark.timeout(1200))
    # Until the first file has built the image, any other worker with a guest's tests would only wait.
    first = [item for item in items if item.path == items[0].path]
    packages = [item for item in items if item.path.parent.name == "package" and item not in first]
    ahead = {*first, *packages}
    items[:] = [*first, *packages, *(item for item in items if item not in ahead)]
