import sys

import pytest
import torch

from lit_optim.hardware import memory

CPU = torch.device("cpu")


@pytest.mark.parametrize(("line", "controller"), [("0::/a/b", ""), ("4:memory:/a/b", "memory")])
def test_a_parent_control_groups_limit_counts(tmp_path, monkeypatch, line, controller):
    limit, usage, cache = memory.CGROUP_FILES[controller]
    for group, value in (("a", "5000"), ("a/b", "max")):
        folder = tmp_path / controller / group
        folder.mkdir(parents=True)
        for name, text in {limit: value, usage: "3000", "memory.stat": f"{cache} 400\n"}.items():
            (folder / name).write_text(text)
    (tmp_path / "membership").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert memory.free(CPU, processes=2) == 1200


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits")
def test_an_allocation_past_the_limit_fails_as_out_of_memory():
    with pytest.raises(RuntimeError) as error, memory.failing_past(CPU, 2**20):
        torch.empty(2**30)
    assert memory.is_out_of_memory(error.value)
    assert not memory.is_out_of_memory(RuntimeError("shapes cannot be multiplied"))
