import atexit
import gc
import os

import pytest
import torch
from hypothesis import settings

from tests import helpers

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or each collection in a test walks all of torch and transformers
    atexit.register(gc.unfreeze)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Runs a test on each kind of device, which `make_trainer` then uses."""
    monkeypatch.setattr(helpers, "accelerator", request.param)
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test gets its own folder, seed and environment."""
    environment = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    torch.manual_seed(0)
    yield
    os.environ.clear()
    os.environ.update(environment)
