"""A database backend that lets a worker's many threads share a few connections."""

from scheduler.pool.hooks import give_back, install

__all__ = ["give_back", "install"]
