import pytest
from harness import Kernel


@pytest.fixture
def kernel(tmp_path):
    with Kernel(tmp_path) as started:
        yield started
