"""Prefect's command line, with SQLite transactions that wait their turn. `serve` starts its server so.

Prefect's transactions read first, and take the write lock later. If another has written in between, SQLite
fails them at once, and the server answers 503. Prefect's Python client then tries again, but its UI does not.
"""

from contextlib import AbstractAsyncContextManager
from typing import Any

from prefect.cli import app
from prefect.server.database.configurations import AioSqliteConfiguration
from prefect.server.database.dependencies import provide_database_interface, set_database_config


class _LockingAtTheStart(AioSqliteConfiguration):
    def begin_transaction(  # type: ignore[override]
        self, session: Any, with_for_update: bool = False
    ) -> AbstractAsyncContextManager[Any]:
        return super().begin_transaction(session, with_for_update=True)


def main() -> None:
    usual = provide_database_interface().database_config
    if isinstance(usual, AioSqliteConfiguration):
        set_database_config(_LockingAtTheStart(connection_url=usual.connection_url))
    app()


if __name__ == "__main__":
    main()
