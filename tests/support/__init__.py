import pytest

pytest.register_assert_rewrite("tests.support.contract", "tests.support.rig", "tests.support.product")
