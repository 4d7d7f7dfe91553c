from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")


def batched(items: Iterable[Item], size: int = 500) -> Iterator[list[Item]]:
    """The items in lists of at most `size`. The default size keeps an SQL `IN` list within every database's limit."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
