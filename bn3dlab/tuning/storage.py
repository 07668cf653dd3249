"""Opens Optuna's storage, a SQLite file or a PostgreSQL server, with locks that end with their process."""

import glob
import json
import os
import shutil
import sqlite3
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import optuna
import sqlalchemy
from filelock import FileLock, Timeout
from optuna.distributions import BaseDistribution, distribution_to_json
from optuna.storages import RDBStorage
from sqlalchemy import text
from sqlalchemy.engine import URL, Connection, make_url
from sqlalchemy.exc import SQLAlchemyError

from bn3dlab.core.case import Config
from bn3dlab.core.errors import InputError, InputTypeError, StoreError
from bn3dlab.toolchain.build import digest
from bn3dlab.workspace import require_utf8

SCHEMA = "v3.2.0.a"  # the revision of Optuna's tables that the SQL here writes
HEARTBEAT_SECONDS = 5
GRACE_SECONDS = 90  # longer than SQLite may keep a writer waiting
_FORMS = "postgresql://USER@HOST:PORT/DATABASE or sqlite:///FILE"
_TRIALS = "trials JOIN trial_user_attributes USING (trial_id)"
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
    """Tells whether it got the lock, which is then held until the stack closes."""
    folder.mkdir(exist_ok=True)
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
    """Optuna's tables, with named locks that all their users share.

    They are read, and trials are written, in plain SQL: Optuna's own calls take longer than a run on the emulator.
    """

    def __init__(self, name: str, url: str, arguments: dict[str, Any], folder: Path | None, stack: ExitStack) -> None:
        """`folder` holds the locks of a file. A server has its own."""
        self.name = name
        self._url, self._arguments, self._stack = url, arguments, stack
        try:
            self._engine = sqlalchemy.create_engine(url, connect_args=arguments)
        except ImportError as error:
            raise InputError(f"PostgreSQL needs a driver ({error}). Install bn3dlab's extra `postgres`.") from None
        stack.callback(self._engine.dispose)
        if folder:
            self._try_lock = partial(_lock_file, folder)
        else:
            locks = stack.enter_context(self._engine.execution_options(isolation_level="AUTOCOMMIT").connect())
            self._try_lock = partial(_lock_on_server, locks)
        self._has_tables = sqlalchemy.inspect(self._engine).has_table("alembic_version")  # which is made last

    @cached_property
    def optuna(self) -> RDBStorage:
        """Opens Optuna's own interface, which makes the tables if need be. Nothing is written without it."""
        try:
            with self.lock("tables"):  # two processes that both find the database empty would both create them
                heartbeat: dict[str, Any] = {"heartbeat_interval": HEARTBEAT_SECONDS, "grace_period": GRACE_SECONDS}
                storage = RDBStorage(self._url, {"connect_args": self._arguments}, **heartbeat)
        except RuntimeError as error:  # the tables are those of another Optuna
            raise StoreError(f"{self.name} cannot be opened: {_cause(error)}.") from None
        self._stack.callback(storage.engine.dispose)
        self._stack.callback(storage.remove_session)
        if (schema := storage.get_current_version()) != SCHEMA:
            raise StoreError(
                f"Optuna {optuna.__version__} has the tables of {schema}, and bn3dlab writes those of {SCHEMA}. "
                "Upgrade bn3dlab, or install an earlier Optuna and name another results folder."
            )
        self._has_tables = True
        return storage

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

    def _rows(self, query: str, **values: Any) -> Sequence[Any]:
        with self._engine.connect() as connection:
            return connection.execute(text(query), values).all() if self._has_tables else []

    def studies(self) -> dict[str, dict[str, Any]]:
        """Returns each study's user attributes by its name, in the order of their creation."""
        found: dict[str, dict[str, Any]] = {}
        query = "SELECT study_name, key, value_json FROM studies JOIN study_user_attributes USING (study_id)"
        for name, key, value in self._rows(f"{query} ORDER BY study_id"):
            found.setdefault(name, {})[key] = json.loads(value)
        return found

    def trials(self, study: str, first: int = 0) -> dict[int, dict[str, Any]]:
        """Returns the user attributes and the `state` of a study's trials by their ids, from the id `first` on."""
        query = f"SELECT trial_id, state, key, value_json FROM {_TRIALS} JOIN studies USING (study_id)"
        query += " WHERE study_name = :study AND trial_id >= :first ORDER BY trial_id"
        found: dict[int, dict[str, Any]] = {}
        for trial_id, state, key, value in self._rows(query, study=study, first=first):
            found.setdefault(trial_id, {"state": state})[key] = json.loads(value)
        return found

    def running_trials(self) -> list[tuple[int, Any]]:
        """Returns the id and the owner of each running trial, in all studies."""
        rows = self._rows(f"SELECT trial_id, value_json FROM {_TRIALS} WHERE state = 'RUNNING' AND key = 'owner'")
        return [(trial_id, json.loads(owner)) for trial_id, owner in rows]

    def start_trial(
        self,
        study_id: int,
        config: Config,
        distributions: Mapping[str, BaseDistribution],
        attributes: Mapping[str, Any],
    ) -> int:
        """Adds a running trial with its first heartbeat, and returns its id. The caller holds the study's lock."""
        study = {"study_id": study_id}
        with self.optuna.engine.begin() as connection:
            number = connection.scalar(text("SELECT COUNT(*) FROM trials WHERE study_id = :study_id"), study)
            _insert(connection, "trials", **study, number=number, state="RUNNING", datetime_start=str(datetime.now()))
            trial_id = connection.scalar(text("SELECT MAX(trial_id) FROM trials WHERE study_id = :study_id"), study)
            for name, own in distributions.items():
                point = {"param_name": name, "param_value": own.to_internal_repr(config[name])}
                _insert(
                    connection, "trial_params", trial_id=trial_id, **point, distribution_json=distribution_to_json(own)
                )
            _set_attributes(connection, trial_id, attributes)
            beat = "INSERT INTO trial_heartbeats (trial_id, heartbeat) VALUES (:id, CURRENT_TIMESTAMP)"
            connection.execute(text(beat), {"id": trial_id})
        return int(trial_id)

    def end_trial(self, trial_id: int, state: str, value: float | None, attributes: Mapping[str, Any]) -> None:
        """Ends a trial, unless another process has given it up after a missed heartbeat, and has its point."""
        end = "UPDATE trials SET state = :state, datetime_complete = :now WHERE trial_id = :id AND state = 'RUNNING'"
        with self.optuna.engine.begin() as connection:
            if connection.execute(text(end), {"id": trial_id, "state": state, "now": str(datetime.now())}).rowcount:
                _set_attributes(connection, trial_id, attributes)
                if value is not None:
                    _insert(
                        connection, "trial_values", trial_id=trial_id, objective=0, value=value, value_type="FINITE"
                    )


def _insert(connection: Connection, table: str, **row: Any) -> None:
    connection.execute(text(f"INSERT INTO {table} ({', '.join(row)}) VALUES (:{', :'.join(row)})"), row)


def _set_attributes(connection: Connection, trial_id: int, attributes: Mapping[str, Any]) -> None:
    for key, value in attributes.items():
        _insert(connection, "trial_user_attributes", trial_id=trial_id, key=key, value_json=json.dumps(value))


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
        place.parent.mkdir(parents=True, exist_ok=True)
        # SQLite's default journal: a write-ahead log needs shared memory, which a network folder lacks.
        return Store(name, f"sqlite:///{quote(name)}", {"timeout": 60}, place.parent / "locks", stack)
    # The password goes to the driver alone, so that neither Optuna nor SQLAlchemy has it in a URL to print.
    arguments: dict[str, Any] = {"connect_timeout": 10, "keepalives_idle": 30, **place.query}
    arguments["options"] = f"{_SESSION} {arguments.get('options', '')}"
    if place.password:
        arguments["password"] = place.password
    return Store(name, _public(place).render_as_string(), arguments, None, stack)


def _public(url: URL) -> URL:
    return URL.create(url.drivername, url.username, None, url.host, url.port, url.database)


def public_name(place: Path | URL) -> str:
    return str(place if isinstance(place, Path) else _public(place).set(drivername="postgresql"))


def _cause(error: BaseException) -> str:
    inner = error.__cause__ if isinstance(error, optuna.exceptions.StorageInternalError) else error
    return " ".join(str(getattr(inner, "orig", inner)).split()).rstrip(".")


@contextmanager
def open_to_read(place: Path | URL) -> Iterator[Store]:
    """Opens a store, or a copy of a read-only one: SQLite may write beside the file even to read it."""
    with ExitStack() as stack:
        if isinstance(place, Path) and not (os.access(place, os.W_OK) and os.access(place.parent, os.W_OK)):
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
        except failures as error:
            advice = " If the disk has room, restore the file or move it away." if isinstance(place, Path) else ""
            raise StoreError(f"{name} cannot be opened: {_cause(error)}.{advice}") from None
        try:
            yield store
        except failures as error:
            advice = "Finished trials are kept; once that is fixed, the same command carries on."
            raise StoreError(f"{name} cannot be read or written: {_cause(error)}. {advice}") from None
