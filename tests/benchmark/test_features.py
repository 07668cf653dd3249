"""The benchmark of the features counts the workers' memory, gives a failure no time, and asks only what exists."""

import inspect

from support import ROOT

import bn3dlab
from benchmarks import features
from bn3dlab.cli import main


def test_a_workers_memory_counts_and_a_failure_has_no_time(tmp_path):
    release = features.Release(ROOT, tmp_path / "release")
    worker = "import time; held = b'1' * (200 << 20); time.sleep(1)"
    taken, _ = release.run("-c", f"import subprocess, sys; subprocess.run([sys.executable, '-c', {worker!r}])")
    assert 200 < taken.peak_mib < 300
    assert release.measure(features.Job("check", "", "", "Python", "check", "no_such_operator", {})) is None


def test_each_row_asks_for_options_that_exist():
    jobs = {job.title: job for job in features.jobs()}
    assert jobs["find-knobs project large command"].words()[-1] == "--find-knobs"
    for job in (job for job in jobs.values() if job.subject == "project" and job.name not in ("call", "export")):
        if job.interface == "Python":
            assert job.keywords.keys() <= inspect.signature(getattr(bn3dlab, job.name)).parameters.keys() | {"shape"}
        else:
            main.get_command(None, job.name).make_context(job.name, job.words()[3:])
