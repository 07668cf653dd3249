import os
import re
import tempfile

import pytest
import support
from hypothesis import HealthCheck, settings

from bn3dlab import BackendError, backends, workspace
from bn3dlab.calls import plans

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """One empty build cache for the run, so that it tests the builds and leaves the user's cache alone."""
    if "BN3DLAB_CACHE" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="bn3dlab-cache-")
        config.add_cleanup(cache.cleanup)
        os.environ["BN3DLAB_CACHE"] = cache.name


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    support.is_slow = item.get_closest_marker("slow") is not None


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, tmp_path_factory, monkeypatch, request):
    if request.node.get_closest_marker("npu"):
        try:
            backends.select("npu")
        except BackendError as error:
            pytest.skip(str(error))
    else:  # `auto` must mean cpu in these tests, also on a machine with a card
        monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
        # Otherwise a sweep would wait for the cores while one of another pytest process has them.
        monkeypatch.setenv("BN3DLAB_LOCKS", str(tmp_path_factory.getbasetemp()))
    for name in ("BN3DLAB_WORKSPACE", "BN3DLAB_RESULTS", "BN3DLAB_CXXFLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("BN3DLAB_THREADS", "2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plans, "RECHECK_SECONDS", 0)
    plans.refresh()


@pytest.fixture
def kernels(tmp_path):
    """The editable kernels of a new workspace in the current folder."""
    workspace.init(tmp_path)
    return tmp_path / "kernels"


@pytest.fixture
def cpu_kernel(kernels):
    """BN3DTrainingReduceGrad's cpu folder, with a search space that needs only one variant."""
    folder = kernels / "bn3d_training_reduce_grad" / "cpu"
    knobs = folder / "knobs.toml"
    text = knobs.read_text().replace("values = [1, 2, 4]", "values = [4]")
    knobs.write_text(re.sub(r"values = \[0, 1\]\ndefault = .", "values = [0]\ndefault = 0", text))
    return folder
