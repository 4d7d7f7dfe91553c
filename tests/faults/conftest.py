from contextlib import ExitStack

import pytest

from tests.faults.stack import Stack


@pytest.fixture(scope="module")
def shared_stack(tmp_path_factory):
    with ExitStack() as cleanup:
        yield Stack(tmp_path_factory.mktemp("stack"), cleanup)


@pytest.fixture
def stack(shared_stack):
    yield shared_stack
    print(shared_stack.logs())  # pytest shows it if the test failed.
