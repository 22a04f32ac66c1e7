import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, random_split

from lit_optim.callbacks import LastCheckpoint, Speedups
from lit_optim.hardware.kernels import cheap_dropout_masks
from tests.helpers import Hooks, Regressor, assert_identical, fitted, loader, rows


class Mixed(Regressor):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 2, padding=1)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True) for _ in range(2))
        )

    def loss(self, batch):
        features = self.conv(batch[0].view(-1, 2, 2, 2)).flatten(1)[:, :32].reshape(-1, 4, 8)
        return F.mse_loss(self.net(self.blocks(features).mean(1)), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2, eps=1e-3)


def shuffled():
    part, _ = random_split(rows(), [56, 8], torch.Generator().manual_seed(0))
    return DataLoader(part, 8, shuffle=True)


@pytest.mark.parametrize(
    "lever",
    [
        {"batched_fetch": True},
        {"num_workers": 1, "prefetch_factor": 3, "pin_memory": True},
        {"checkpointing": ["blocks.0", "net"]},
        {"tf32": True},
        {"fused_optimizer": True},
        {"channels_last": True},
        {"attention": "math"},
        {"threads": 2},
    ],
    ids=lambda lever: next(iter(lever)),
)
def test_each_lever_trains_the_same_and_is_undone(lever, device):
    def state():
        flash = torch.backends.cuda.flash_sdp_enabled()
        return torch.get_num_threads(), torch.get_float32_matmul_precision(), flash

    before, model = state(), Mixed()
    result = fitted(model, Speedups(**lever), train=shuffled())
    error = 2e-3 if device.type == "cuda" else 1e-4  # convolutions there use TF32
    torch.testing.assert_close(result, fitted(Mixed(), train=shuffled()), rtol=1e-3, atol=error)
    assert state() == before and model.conv.weight.is_contiguous()
    assert "forward" not in vars(model.net)


def test_the_levers_take_effect():
    def check(trainer, model, *_):
        data = trainer.train_dataloader
        assert (data.num_workers, data.prefetch_factor, data.collate_fn) == (1, 3, list)
        assert trainer.optimizers[0].param_groups[0]["fused"] and torch.get_num_threads() == 2
        assert not model.conv.weight.is_contiguous() and not torch.backends.cuda.flash_sdp_enabled()

    levers = {"fused_optimizer": True, "channels_last": True, "batched_fetch": True}
    speedups = Speedups(**levers, attention="math", num_workers=1, prefetch_factor=3, threads=2)
    fitted(Mixed(), speedups, Hooks(on_train_batch_end=check))


def test_a_run_can_be_tuned_half_way():
    fitted(Mixed(), LastCheckpoint())
    speedups = Speedups(fused_optimizer=True, channels_last=True)
    resumed = fitted(
        Mixed(), speedups, LastCheckpoint(), max_epochs=2, ckpt_path="checkpoints/last.ckpt"
    )
    torch.testing.assert_close(resumed, fitted(Mixed(), max_epochs=2), rtol=1e-3, atol=1e-4)


def test_a_stream_gets_no_workers():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(rows())

    result = fitted(Regressor(), Speedups(num_workers=2), train=DataLoader(Stream(), 8))
    assert_identical(result, fitted(Regressor(), train=loader()))


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5])
def test_cheap_masks_drop_the_same_share_and_follow_the_seed(rate):
    def masks():
        torch.manual_seed(0)
        return torch.stack([F.dropout(torch.ones(10**6), rate) for _ in range(2)])

    usual = masks()
    with cheap_dropout_masks():
        cheap = masks()
        assert_identical(masks(), cheap)
    assert_identical(masks(), usual)
    assert not torch.equal(cheap[0], cheap[1]) and cheap.max() == usual.max()
    assert (cheap == 0).float().mean().item() == pytest.approx(rate, abs=4 * (rate / 2e6) ** 0.5)
