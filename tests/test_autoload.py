import subprocess
import sys

import lightning.pytorch as pl
import pytest
import pytorch_lightning

from lit_optim.autoload import NAMES
from lit_optim.callbacks import GPUMonitor
from lit_optim.errors import InputError
from tests.helpers import Regressor, fitted, make_trainer

DECODING = ("exact_match", "kv_cache")


def attached(*callbacks, **options):
    return [type(callback).__name__ for callback in make_trainer(*callbacks, **options).callbacks]


@pytest.mark.parametrize("namespace", [pl, pytorch_lightning])
def test_names_in_any_spelling_attach_once(monkeypatch, namespace):
    monkeypatch.setenv("LIT_OPTIM", "Doctor, throughput,NaNGuard,nan_guard,gpu")
    names = attached(GPUMonitor(), namespace=namespace)
    assert names == ["GPUMonitor", "Doctor", "ThroughputLogger", "NaNGuard"]


def test_every_name_works_in_a_fit(monkeypatch, capsys):
    monkeypatch.setenv("LIT_OPTIM", ",".join(NAMES.keys() - {"compile", *DECODING}))
    fitted(Regressor())
    assert "Doctor: a step takes" in capsys.readouterr().out


@pytest.mark.parametrize("name", DECODING)
def test_a_decoding_callback_refuses_a_model_that_cannot_decode(monkeypatch, name):
    monkeypatch.setenv("LIT_OPTIM", name)
    with pytest.raises(InputError, match=f"{NAMES[name]} needs one model"):
        fitted(Regressor())


def test_a_wrong_name_is_refused(monkeypatch):
    monkeypatch.setenv("LIT_OPTIM", "docter")
    with pytest.raises(InputError, match=r"'docter'.*doctor"):
        make_trainer()


def test_without_the_variable_nothing_is_attached_or_imported():
    script = "import sys, lightning; lightning.Trainer(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    ours = {name for name in modules if name.startswith("lit_optim.")}
    assert ours == {"lit_optim.autoload", "lit_optim.errors"}
    assert attached() == []
