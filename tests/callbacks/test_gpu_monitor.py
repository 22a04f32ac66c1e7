import itertools
import threading
import time
from types import SimpleNamespace

import pynvml
import pytest
import torch

from lit_optim.callbacks import GPUMonitor
from lit_optim.hardware import sensors
from tests.helpers import Hooks, Record, Regressor, loader, make_trainer


def failing(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def nvml(monkeypatch):
    """A fake in the units of nvml.h. `set` replaces one of its calls."""
    fake = SimpleNamespace(threads=set(), readings=0)
    fake.set = lambda name, call: monkeypatch.setattr(pynvml, name, call)
    energy = itertools.count(10**12, 3_600_000)

    def power(handle):
        fake.threads.add(threading.current_thread().name)
        fake.readings += 1
        return 250_000

    fake.set("nvmlInit", lambda: None)
    fake.set("nvmlShutdown", lambda: None)
    fake.set("nvmlDeviceGetHandleByUUID", {"GPU-abc": "handle"}.__getitem__)
    fake.set("nvmlDeviceGetUtilizationRates", lambda _: SimpleNamespace(gpu=90, memory=5))
    fake.set("nvmlDeviceGetPowerUsage", power)
    fake.set("nvmlDeviceGetTemperatureV", lambda handle, sensor: 70)
    fake.set("nvmlDeviceGetTotalEnergyConsumption", lambda _: next(energy))
    fake.set("nvmlDeviceGetCurrentClocksEventReasons", lambda _: 0x1)
    stats = {"reserved_bytes.all.current": 2**32, "inactive_split_bytes.all.current": 2**30}
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda _: stats)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="abc"))
    monkeypatch.setattr(sensors, "gpu_sensor", sensors.GPUSensor)
    return fake


def fit(nvml=None, readings=3):
    def wait(*_):
        target = nvml.readings + readings if nvml else 0
        while nvml and nvml.readings < target:
            time.sleep(0.001)

    record = Record()
    monitor = GPUMonitor(interval_sec=0.001)
    trainer = make_trainer(
        Hooks(on_train_batch_start=wait), monitor, logger=record, log_every_n_steps=2
    )
    trainer.fit(Regressor(), loader())
    assert "GPUMonitor" not in [thread.name for thread in threading.enumerate()]
    return {key: values[-1] for key, values in record.values.items()}


def test_units(nvml):
    logged = fit(nvml)
    assert {key: value for key, value in logged.items() if key.startswith("gpu/")} == {
        "gpu/utilization": 90,
        "gpu/memory_gib": 4,
        "gpu/fragmentation": 0.25,
        "gpu/power_w": 250,
        "gpu/temperature_c": 70,
        "gpu/energy_wh": nvml.readings - 1,
        "gpu/throttled": 0,
    }
    assert nvml.threads == {"GPUMonitor"}


def test_an_unsupported_field_is_left_out(nvml):
    nvml.set("nvmlDeviceGetUtilizationRates", failing(pynvml.NVML_ERROR_NOT_SUPPORTED))
    logged = fit(nvml)
    assert "gpu/utilization" not in logged
    assert logged["gpu/power_w"] == 250


def test_without_a_driver_memory_is_still_read(nvml, capsys):
    nvml.set("nvmlInit", failing(pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    assert fit()["gpu/memory_gib"] == 4
    assert "NVML is not usable" in capsys.readouterr().out


def test_sustained_trouble_warns_once(nvml):
    nvml.set("nvmlDeviceGetUtilizationRates", lambda _: SimpleNamespace(gpu=12))
    nvml.set("nvmlDeviceGetCurrentClocksEventReasons", lambda _: 0x20)
    with pytest.warns(UserWarning, match="GPUMonitor") as caught:
        fit(nvml, readings=25)
    messages = [str(w.message) for w in caught if "GPUMonitor" in str(w.message)]
    assert len(messages) == 2
    assert "below 50%" in messages[0]
    assert "heat" in messages[1]


def test_a_cpu_run_logs_the_host_alone():
    logged = fit()
    assert logged["cpu/memory_gib"] > 0
    assert not any(key.startswith("gpu/") for key in logged)


@pytest.mark.gpu
def test_a_real_gpu():
    trainer = make_trainer(
        GPUMonitor(interval_sec=0.05), accelerator="cuda", devices=1, max_epochs=20
    )
    trainer.fit(Regressor(), loader())
    assert 0 <= trainer.callback_metrics["gpu/utilization"] <= 100
    assert trainer.callback_metrics["gpu/power_w"] > 0
