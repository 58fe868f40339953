import os

import pytest
from harness import Kernel


def pytest_collection_modifyitems(config, items):
    """Near a cap, Linux sometimes thrashes instead of killing. No other test is retried: that would hide a race."""
    if os.environ.get("CI") and config.pluginmanager.hasplugin("rerunfailures"):
        for item in items:
            if item.get_closest_marker("oom"):
                item.add_marker(pytest.mark.flaky(reruns=1))


@pytest.fixture
def kernel(tmp_path):
    with Kernel(tmp_path) as started:
        yield started
