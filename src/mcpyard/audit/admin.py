"""The record of an administrator's change, made through the API or by a command."""

import logging
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from mcpyard.audit.wording import RowFormatter
from mcpyard.config.audit import AuditSettings
from mcpyard.config.home import Home
from mcpyard.config.model import Config
from mcpyard.config.secrets import learn_secrets
from mcpyard.core.faults import SourceFailed
from mcpyard.core.masking import MASK, Masker
from mcpyard.core.secrets import is_secret_name
from mcpyard.store import audit as rows
from mcpyard.store.audit import AuditRow
from mcpyard.store.database import Database, StoreError
from mcpyard.wire.errors import MCPError

log = logging.getLogger("mcpyard")

# These give values to variables. Any may be a secret, whatever it is called.
_VARIABLES = ("values", "settings", "env", "headers")


class AdminChange(Struct):
    """What was asked for. Its result is never recorded, since that may be a new secret."""

    principal: str
    via: str
    name: str
    arguments: dict[str, Any]
    details: dict[str, Any]


class ChangeAttempt:
    def __init__(self, change: AdminChange, masker: Masker, settings: AuditSettings) -> None:
        arguments, hidden = _concealed(change.arguments)
        self._formatter = RowFormatter(
            Masker([*masker.literals, *hidden]), settings.max_argument_bytes
        )
        self._began = time.perf_counter()
        self._row = self._formatter.row(
            "admin",
            change.principal,
            change.name,
            "started",
            arguments=arguments,
            details=change.details,
        )
        self._row.client = change.via

    def started(self) -> AuditRow:
        return replace(self._row)

    def ended(self, failure: BaseException | None) -> AuditRow:
        if isinstance(failure, MCPError):
            is_fault = isinstance(failure, StoreError | SourceFailed)
            outcome, reason = "failed" if is_fault else "refused", failure.message
        elif isinstance(failure, Exception):
            outcome, reason = "failed", type(failure).__name__
        else:
            outcome, reason = "cancelled" if failure else "ok", ""
        duration = int((time.perf_counter() - self._began) * 1e6)
        reason = self._formatter.text(reason)
        return replace(self._row, outcome=outcome, reason=reason, duration=duration)


def _concealed(arguments: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The arguments without the values of variables, and the texts that no message may repeat."""
    shown = dict(arguments)
    hidden = [value for name, value in arguments.items() if is_secret_name(name)]
    for key in _VARIABLES:
        given = arguments.get(key)
        if isinstance(given, list):
            pairs = [str(word).partition("=")[::2] for word in given if "=" in str(word)]
        elif isinstance(given, dict):
            pairs = list(given.items())
        else:
            continue
        shown[key] = {name: MASK for name, _ in pairs}
        for _, value in pairs:
            hidden += value if isinstance(value, list) else [value]
    return shown, [value for value in hidden if isinstance(value, str)]


@asynccontextmanager
async def recording(
    change: AdminChange, database: Database, config: Config, home: Home
) -> AsyncIterator[None]:
    """For a command, which is known to have been a change only once it writes or fails."""
    settings = config.settings.audit
    if not settings.enabled:
        yield
        return
    masker = Masker()
    learn_secrets(masker, config, home, os.curdir)
    attempt = ChangeAttempt(change, masker, settings)
    started = [attempt.started()] if settings.strict else []
    if started:
        await database.run(partial(rows.append, rows=started))
    database.tried_to_write, failure = False, None
    try:
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        ended = [attempt.ended(failure)] if failure or database.tried_to_write else []

        def write(connection: sa.Connection) -> None:
            if ended:
                rows.append(connection, ended)
            rows.remove(connection, started)

        try:
            if (ended or started) and not isinstance(failure, StoreError):
                await database.run(write)
        except StoreError as error:
            log.error("The audit log has no record of this. %s", error.message)
