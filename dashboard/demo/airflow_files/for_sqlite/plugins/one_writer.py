"""Keeps the demo's API server from deadlocking on SQLite's one write lock.

Airflow writes its audit log on the event loop. If another request holds the lock and needs that loop to
commit, each waits for the other. So requests that may write take turns.
"""

import asyncio

from airflow.plugins_manager import AirflowPlugin


class TakeTurns:
    def __init__(self, app):
        self.app, self.turn = app, asyncio.Lock()

    async def __call__(self, scope, receive, send):
        if scope.get("method", "GET") == "GET":
            return await self.app(scope, receive, send)
        async with self.turn:
            return await self.app(scope, receive, send)


class OneWriter(AirflowPlugin):
    name = "one_writer"
    fastapi_root_middlewares = ({"name": "Take turns to write", "middleware": TakeTurns},)
