"""Opens Optuna's storage, a SQLite file or a PostgreSQL server, with locks that end with their process."""

import glob
import os
import shutil
import sqlite3
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import optuna
import sqlalchemy
from filelock import FileLock, Timeout
from optuna.storages import RDBStorage
from sqlalchemy.engine import URL, Connection, make_url
from sqlalchemy.exc import SQLAlchemyError

from bn3dlab.core.errors import InputError, InputTypeError, StoreError
from bn3dlab.toolchain.build import digest
from bn3dlab.workspace import require_utf8

HEARTBEAT_SECONDS = 5
GRACE_SECONDS = 90  # longer than SQLite may keep a writer waiting
_FORMS = "postgresql://USER@HOST:PORT/DATABASE or sqlite:///FILE"
# Heartbeats are stored without a time zone. The probes free the locks of a host that lost its power or network.
_SESSION = "-c timezone=UTC -c tcp_keepalives_idle=30 -c tcp_keepalives_interval=10 -c tcp_keepalives_count=3"


def locate(results: Path, storage: str | None) -> Path | URL:
    """Returns the database's file or URL. No message repeats `storage`, any part of which may be the password."""
    if storage is None:
        return require_utf8(results / "studies.db")
    if not isinstance(storage, str):
        raise InputTypeError(f"storage must be a URL, {_FORMS}.")
    try:
        url = make_url(storage.strip())
    except (SQLAlchemyError, ValueError):
        raise InputError(f"storage is not a URL of the form {_FORMS}.") from None
    kind, _, driver = url.drivername.lower().partition("+")
    if kind == "sqlite" and url.database not in (None, "", ":memory:"):
        return require_utf8(Path(str(url.database)).expanduser().resolve())
    if kind not in ("postgresql", "postgres"):
        raise InputError(f"storage must be {_FORMS}.")
    if any("@" in part for part in (url.host or "", url.database or "", *url.query)):
        raise InputError("storage has a second @. In a password, write it as %40, or use PGPASSWORD.")
    return url.set(drivername=f"postgresql+{driver or 'psycopg'}")


def _lock_file(folder: Path, key: str, single_use: bool, stack: ExitStack) -> bool:
    try:
        stack.enter_context(FileLock(folder / key).acquire(blocking=False))
    except Timeout:
        return False
    if single_use:
        stack.callback((folder / key).unlink, missing_ok=True)
    return True


def _lock_on_server(connection: Connection, key: str, single_use: bool, stack: ExitStack) -> bool:
    number = sqlalchemy.literal(int(key, 16) - 2**63, sqlalchemy.BigInteger)

    def unlock() -> None:
        with suppress(SQLAlchemyError):  # a connection that is lost has dropped its locks
            connection.scalar(sqlalchemy.select(sqlalchemy.func.pg_advisory_unlock(number)))

    if taken := connection.scalar(sqlalchemy.select(sqlalchemy.func.pg_try_advisory_lock(number))):
        stack.callback(unlock)
    return bool(taken)


class Store:
    """Optuna's storage, with named locks that all its users share.

    `try_lock(key, single_use, stack)` tells whether it got a lock, which is then held until the stack closes.
    """

    def __init__(self, name: str, try_lock: Callable[..., bool], url: str, arguments: dict[str, Any]) -> None:
        self.name = name
        self._try_lock = try_lock
        with self.lock("tables"):  # two processes that both find the database empty would both create them
            self.optuna = RDBStorage(
                url, {"connect_args": arguments}, heartbeat_interval=HEARTBEAT_SECONDS, grace_period=GRACE_SECONDS
            )

    @contextmanager
    def lock(self, name: str, single_use: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            while not self._try_lock(digest(name), single_use, stack):
                time.sleep(0.01)
            yield

    def is_abandoned(self, name: str) -> bool:
        """Tells whether the process that took this single-use lock has ended."""
        with ExitStack() as stack:
            return self._try_lock(digest(name), True, stack)

    def running_trials(self) -> list[int]:
        """Returns the running trials of all studies. Optuna's own interface would need a query for each."""
        with self.optuna.engine.connect() as connection:
            return list(connection.scalars(sqlalchemy.text("SELECT trial_id FROM trials WHERE state = 'RUNNING'")))


@contextmanager
def quiet() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def _connect(place: Path | URL, name: str, stack: ExitStack) -> Store:
    if isinstance(place, Path):
        (place.parent / "locks").mkdir(parents=True, exist_ok=True)
        # SQLite's default journal: a write-ahead log needs shared memory, which a network folder lacks.
        return Store(name, partial(_lock_file, place.parent / "locks"), f"sqlite:///{quote(name)}", {"timeout": 60})
    # The password goes to the driver alone, so that neither Optuna nor SQLAlchemy has it in a URL to print.
    arguments: dict[str, Any] = {"connect_timeout": 10, "keepalives_idle": 30, **place.query}
    arguments["options"] = f"{_SESSION} {arguments.get('options', '')}"
    if place.password:
        arguments["password"] = place.password
    url = _public(place).render_as_string()
    try:
        engine = sqlalchemy.create_engine(url, connect_args=arguments, isolation_level="AUTOCOMMIT")
    except ImportError as error:
        raise InputError(f"PostgreSQL needs a driver ({error}). Install bn3dlab's extra `postgres`.") from None
    stack.callback(engine.dispose)
    return Store(name, partial(_lock_on_server, stack.enter_context(engine.connect())), url, arguments)


def _public(url: URL) -> URL:
    return URL.create(url.drivername, url.username, None, url.host, url.port, url.database)


def public_name(place: Path | URL) -> str:
    return str(place if isinstance(place, Path) else _public(place).set(drivername="postgresql"))


def _cause(error: BaseException) -> str:
    inner = error.__cause__ if isinstance(error, optuna.exceptions.StorageInternalError) else error
    return " ".join(str(getattr(inner, "orig", inner)).split()).rstrip(".")


@contextmanager
def open_to_read(place: Path | URL) -> Iterator[Store]:
    """Opens a store, or a copy of a read-only one: SQLite and our locks write beside the file even to read it."""
    with ExitStack() as stack:
        if isinstance(place, Path):
            needed = [path for path in (place, place.parent, place.parent / "locks") if path.exists()]
            if not all(os.access(path, os.W_OK) for path in needed):
                scratch = stack.enter_context(tempfile.TemporaryDirectory())
                for file in place.parent.glob(f"{glob.escape(place.name)}*"):  # with its journal or write-ahead log
                    shutil.copyfile(file, Path(scratch, file.name))
                place = Path(scratch, place.name)
        yield stack.enter_context(open_store(place))


@contextmanager
def open_store(place: Path | URL) -> Iterator[Store]:
    """Opens a store, and turns its failures into StoreError."""
    name = public_name(place)
    failures = (SQLAlchemyError, sqlite3.Error, optuna.exceptions.StorageInternalError)
    with quiet(), ExitStack() as stack:
        try:
            store = _connect(place, name, stack)
        except (*failures, RuntimeError) as error:
            advice = " If the disk has room, restore the file or move it away." if isinstance(place, Path) else ""
            raise StoreError(f"{name} cannot be opened: {_cause(error)}.{advice}") from None
        stack.callback(store.optuna.engine.dispose)
        stack.callback(store.optuna.remove_session)
        try:
            yield store
        except failures as error:
            raise StoreError(
                f"{name} cannot be read or written: {_cause(error)}. "
                "Finished trials are kept; once that is fixed, the same command carries on."
            ) from None
