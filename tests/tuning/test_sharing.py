"""Many workers on one study: on SQLite, on a real PostgreSQL, and on stand-ins for several cards."""

import itertools
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

import optuna
import pytest
from support import BN, ROOT, cli, cli_json, need
from tuning_support import STANDINS, hung_worker, processes_here, samples, states, tried, until

import bn3dlab
from bn3dlab.tuning import storage as storages

PASSWORD, IN_URL = "s3cr:t/{x}@", "s3cr%3At%2F%7Bx%7D%40"


@pytest.fixture(scope="module")
def server():
    """A throw-away PostgreSQL that listens only on a socket in its own folder."""
    folders = [os.environ["PATH"], *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin")))]
    initdb = shutil.which("initdb", path=os.pathsep.join(folders))
    need(initdb or "initdb")
    if not os.environ.get("CI"):
        pytest.importorskip("psycopg")
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory(prefix="bn3dlab-pg-") as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            for path in (folder, Path(folder, "password")):
                shutil.chown(path, user)
        run = partial(subprocess.run, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        run(
            [initdb, "-D", "data", "-U", "tuner", "-A", "scram-sha-256", "--pwfile=password", "--no-sync", "-E", "UTF8"]
        )
        control = [Path(initdb).resolve().with_name("pg_ctl"), "-D", "data", "-w"]
        run([*control, "-l", "log", "-o", f"-c listen_addresses= -k {folder} -p 5432 -F", "start"])
        try:
            yield folder
        finally:
            run([*control, "-m", "immediate", "stop"])


@pytest.fixture
def postgres(server, tmp_path):
    import psycopg

    name = tmp_path.name.lower()
    login = {"host": server, "port": 5432, "user": "tuner", "password": PASSWORD}
    with psycopg.connect(**login, dbname="postgres", autocommit=True) as connection:
        connection.execute(f'CREATE DATABASE "{name}"')
    return f"postgresql://tuner:{IN_URL}@/{name}?host={server}&port=5432"


@pytest.fixture
def toy(toy):
    yield toy
    for process in processes_here():
        process.kill()


def optunas_trials(url):
    storage = optuna.storages.RDBStorage(url.replace("postgresql:", "postgresql+psycopg:"))
    (study,) = storage.get_all_studies()
    trials = optuna.load_study(study_name=study.study_name, storage=storage).trials
    storage.engine.dispose()
    return trials


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def test_four_processes_finish_one_study_though_one_is_killed(toy, request, kind):
    # Only the default can become a finalist, so that each other point's samples are those of its trial.
    kernel = toy(40, "5000 if n == 0 else 9000")
    url = request.getfixturevalue("postgres") if kind == "postgres" else None
    kernel.tune(trials=1, storage=url)
    options = ["--trials", 20, *["--storage", url] * bool(url)]
    victim = kernel.start(*options, env={**os.environ, "TOY_FAULTS": "h" * 40})
    hung_worker()
    others = [kernel.start(*options, "--seed", n, *["--results", f"host{n}"] * bool(url)) for n in range(3)]
    until(lambda: len(optunas_trials(url) if url else states()) >= 5)
    victim.kill()
    outputs = [process.communicate() for process in [*others, victim]]
    assert [process.returncode for process in others] == [0] * 3, outputs
    (sweep,) = bn3dlab.load_sweeps(storage=url)
    assert len(set(tried(sweep))) == 20
    assert all(json.loads(out)["trials"] == sweep.to_dict()["trials"] for out, _ in outputs[:3])
    stored = optunas_trials(url or "sqlite:///tuning_results/studies.db")  # as its dashboard reads them
    assert sorted(trial.state.name for trial in stored) == ["COMPLETE", "FAIL"] + ["PRUNED"] * 19
    assert [trial.number for trial in stored] == list(range(21))
    assert all(trial.datetime_start <= trial.datetime_complete for trial in stored)
    timed = [(t.params, t.value, t.user_attrs["bn3dlab"]) for t in stored if t.state.name != "FAIL"]
    assert timed == [(trial.config, trial.time_us, trial.to_dict()) for trial in sweep.trials]
    assert all(trial.distributions["n"].choices == tuple(range(40)) for trial in stored)
    log = sorted(samples(), key=lambda sample: sample[2])
    assert sorted(n for _, n, *_ in log if n) == sorted(tried(sweep)[1:] * 3)
    assert all(a[3] <= b[2] for a, b in itertools.pairwise(log))
    until(lambda: not processes_here())
    files = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert not any(b"s3cr" in text for text in [*files, str(outputs).encode()])


@pytest.mark.slow
def test_a_host_that_falls_silent_loses_its_point_to_another(toy, postgres, monkeypatch):
    kernel = toy(3)
    silent = kernel.start("--storage", postgres, env={**os.environ, "TOY_FAULTS": ".hh", "BN3DLAB_LOCKS": "far"})
    hung_worker()
    silent.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(storages, "GRACE_SECONDS", 1)
    sweep = kernel.tune(storage=postgres)
    assert sorted(tried(sweep)) == [0, 1, 2]
    Path("go").touch()
    silent.send_signal(signal.SIGCONT)
    assert json.loads(silent.communicate()[0])["trials"] == sweep.to_dict()["trials"]
    assert sorted(trial.state.name for trial in optunas_trials(postgres)) == ["COMPLETE"] * 3 + ["FAIL"]
    monkeypatch.setenv("BN3DLAB_THREADS", "1")
    assert "the machine was" in kernel.tune(storage=postgres, trials=1).notes[0]
    assert len(cli_json("studies", "--storage", postgres)["studies"]) == 2


@pytest.mark.slow
def test_no_message_shows_a_password(server):
    socket = f"host={server}&port=5432"
    for url, message in [
        (f"postgresql://tuner:s3cret@/postgres?{socket}", "password authentication failed"),
        (f"postgres://tuner@/postgres?{socket}&password=s3cret", "password authentication failed"),
        (f"postgresql://tuner:{IN_URL}@/absent?{socket}", '"absent" does not exist'),
        (f"postgresql://tuner:s3cret@s3cret@/postgres?{socket}", "%40"),
        (f"postgresql://tuner:s3cret/postgres?{socket}", "not a URL"),
        (f"postgresql+nodriver://tuner:s3cret@/postgres?{socket}", "nodriver"),
        (f"oracle://tuner:s3cret@/postgres?{socket}", "must be postgresql://"),
    ]:
        done = cli("studies", "--storage", url)
        assert done.exit_code == 2 and message in done.stderr and "s3cr" not in done.output, done.output


def test_tables_of_another_revision_are_not_written(toy, no_worker, monkeypatch):
    kernel = toy(3)
    kernel.tune(trials=1)
    monkeypatch.setattr(storages, "SCHEMA", "v1")
    with pytest.raises(bn3dlab.StoreError, match="bn3dlab writes those of v1"):
        kernel.tune()
    assert states() == ["COMPLETE"]


def test_a_reader_delays_a_sweep_and_does_not_fail_it(toy, no_worker):
    kernel = toy(3)
    kernel.tune(trials=1)
    reader = sqlite3.connect("tuning_results/studies.db", check_same_thread=False)
    reader.execute("BEGIN")
    reader.execute("SELECT * FROM trials").fetchall()
    threading.Timer(0.3, reader.close).start()
    assert sorted(tried(kernel.tune())) == [0, 1, 2]


def test_each_device_gets_a_worker_and_they_take_turns_on_the_cores(toy):
    sweep = toy(20).tune(devices="0-3")
    assert sorted(tried(sweep)) == list(range(20))
    log = sorted(samples(), key=lambda sample: sample[2])
    assert len({pid for pid, *_ in log}) == 4
    assert all(a[3] <= b[2] for a, b in itertools.pairwise(log))
    assert not processes_here()


def on_cards(cards, *arguments):
    environment = {
        "ASCEND_HOME_PATH": str(STANDINS / "cann"),
        "STANDIN_PYTHON": sys.executable,
        "STANDIN_CARD": cards,
        "PYTHONPATH": f"{STANDINS}:{ROOT}",
        "BN3DLAB_LOCKS": "host-locks",
        "ASCEND_RT_VISIBLE_DEVICES": "1,2",
    }
    command = [sys.executable, "-m", "bn3dlab", "tune", BN, "--shape", "1,4,4,16,16", "--json", *arguments]
    return subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)


def test_two_cards_start_from_the_emulators_ranking():
    done = on_cards("none,Ascend950PR_9579,Ascend950PR_9579", "--devices", "0,1", "--trials", "4")
    assert done.returncode == 0, done.stderr
    sweep = json.loads(done.stdout)
    assert [trial["status"] for trial in sweep["trials"]] == ["ok"] * 4
    assert sorted(path.name for path in Path("host-locks").iterdir()) == [f"bn3dlab-card-{n}.lock" for n in (1, 2)]
    starts = sweep["runs"][0]["warm_start"]
    assert len(starts) == 3 and sweep["trials"][2]["config"] in starts


def test_unlike_cards_do_not_share_a_study():
    done = on_cards("none,Ascend950PR_9579,Ascend950DT_9581", "--devices", "1", "--trials", "2")
    assert done.returncode == 2 and "Ascend950PR_9579" in done.stderr and "Ascend950DT_9581" in done.stderr
    assert bn3dlab.load_sweeps() == []
