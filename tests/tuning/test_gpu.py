import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lit_optim
from tests.helpers import BARE, Regressor


class Wide(Regressor):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 8192), nn.Tanh(), nn.Linear(8192, 8192))

    def loss(self, batch):
        return self.net(batch[0].expand(256, -1, -1)).square().mean()


@pytest.mark.gpu
def test_a_matmul_bound_model_gets_tensor_cores():
    data = DataLoader(TensorDataset(torch.randn(4096, 8)), 32)
    options = BARE | {"accelerator": "cuda", "devices": 1, "max_epochs": 1000}
    tuned = lit_optim.tune(Wide(), train_dataloaders=data, levers=["precision"], **options)
    kept = [row for row in tuned.report.rows[1:] if row.kept]
    assert kept and all(0 < row.gradient_error < 0.15 for row in kept)
