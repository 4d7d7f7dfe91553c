import statistics
import time

import pytest

pytestmark = pytest.mark.bench


def test_help(product):
    def seconds(*words):
        began = time.monotonic()
        product.succeed(*words, "--help")
        return time.monotonic() - began

    for words in ((), ("create",)):
        median = statistics.median(seconds(*words) for _ in range(11))
        print(f"\nbackfillwatch {' '.join([*words, '--help'])}: {median:.2f} s (at most 0.3)")
