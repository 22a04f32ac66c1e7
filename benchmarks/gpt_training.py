"""GPT pretraining through the command line, against `transformers`' Trainer on a Llama."""

import argparse
import functools
import json
import statistics
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from benchmarks.common import DEVICE, header, row, speedup_row, spread
from benchmarks.reference.gpt import plain_loss
from benchmarks.turns import Turn, take_turns
from lit_optim.cli import main as lit_optim
from lit_optim.hardware import memory
from lit_optim.hardware.device import peak_flops
from lit_optim.models.gpt import GPT
from lit_optim.models.gpt.loss import HeadLoss

D12 = {"depth": 12, "heads": 12, "kv_heads": 6, "vocab_size": 65_536, "context": 2048}
# The model, the rows in a batch, and the batches in a step.
SIZES = {
    "4": ({"depth": 4, "vocab_size": 8192, "context": 256}, 8, 1),
    "8": ({"depth": 8, "vocab_size": 16_384, "context": 512}, 8, 1),
    "12": (D12, 16, 4),
}
COMPILE = {
    "class_path": "lit_optim.callbacks.Compile",
    "init_args": {"modules": ["network.layer", "loss.score"]},
}
FIT = [
    "fit",
    "--model=lit_optim.models.gpt.GPT",
    "--trainer.precision=bf16-mixed",
    "--trainer.gradient_clip_val=1",
    "--trainer.max_steps=100000",
    "--trainer.devices=1",
    "--trainer.limit_val_batches=0",
    "--trainer.enable_progress_bar=false",
    "--trainer.enable_model_summary=false",
    f"--trainer.callbacks={json.dumps([COMPILE, 'benchmarks.turns.SupervisedTokens'])}",
]


def fit(settings, *flags):
    lit_optim([*FIT, *(f"--model.{name}={value}" for name, value in settings.items()), *flags])


def llama_config(shape):
    """With a gated MLP two thirds as wide, it has as many parameters."""
    import transformers as hf

    return hf.LlamaConfig(
        vocab_size=shape.vocab_size,
        hidden_size=shape.width,
        intermediate_size=round(shape.width / 6) * 16,
        num_hidden_layers=shape.depth,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        max_position_embeddings=shape.context,
    )


def transformers_trainer(shape, rows, accumulation, **options):
    import transformers as hf

    class Count(hf.TrainerCallback):
        def on_step_end(self, *_, **__):
            Turn.current(rows * accumulation * shape.context)

    tokens = torch.randint(shape.vocab_size, (4096, shape.context))
    arguments = hf.TrainingArguments(
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=accumulation,
        max_steps=100_000,
        use_cpu=DEVICE.type == "cpu",
        disable_tqdm=True,
        **options,
    )
    data = [{"input_ids": each, "labels": each} for each in tokens]
    model = hf.LlamaForCausalLM(llama_config(shape))
    hf.Trainer(model, arguments, train_dataset=data, callbacks=[Count()]).train()


def pretraining(size, rounds):
    settings, rows, accumulation = SIZES[size]
    with torch.device("meta"):
        network = GPT(**settings).network
    shape = network.shape
    data = ["--data=lit_optim.models.gpt.TextData", f"--data.batch_size={rows}"]
    peer = functools.partial(transformers_trainer, shape, rows, accumulation)
    loops = {
        "ours": functools.partial(
            fit, settings, *data, f"--trainer.accumulate_grad_batches={accumulation}"
        ),
        "Trainer's defaults": peer,
        "Trainer, bfloat16, compiled": functools.partial(peer, bf16=True, torch_compile=True),
    }
    startups, rates = take_turns(loops, rounds, seconds=2)
    for name in loops:
        row(
            f"depth {size}: {name}, tokens/s",
            f"{spread(rates[name], 0)}, after {startups[name]:.0f} s",
        )
    for name, target in zip([*loops][1:], (2, 1), strict=True):
        speedup_row(f"depth {size}: times {name}", rates["ours"], rates[name], target)
    weights = sum(x.numel() for x in network.parameters()) - network.embedding.weight.numel()
    per_token = 6 * weights + 12 * shape.depth * shape.width * shape.context
    peak, target = peak_flops(DEVICE, torch.bfloat16, 2), 0.4 if DEVICE.type == "cpu" else 0.45
    share = statistics.median(rates["ours"]) * per_token / peak
    measured = f"{share:.0%} of {peak / 1e9:,.0f} GFLOP/s"
    row(f"depth {size}: share of the matmul peak", measured, f"{target:.0%}", share >= target)


def loss_memory(chunked):
    """The rise over one forward and backward pass: 4,096 tokens, width 768, bfloat16."""
    hidden, head = (torch.randn(n, 768, device=DEVICE, requires_grad=True) for n in (4096, 65_536))
    targets, before = torch.randint(65_536, (4096,), device=DEVICE), memory.used(DEVICE)
    with memory.Peak(DEVICE) as peak:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            inputs = hidden, head, targets
            total = HeadLoss(15)(*inputs)[1] if chunked else plain_loss(*inputs)
        total.backward()
    return (peak.bytes - before) / memory.GIB


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*SIZES, "loss"], default=["4", "8", "loss"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    header("GPT pretraining")
    for case in arguments.cases:
        if case in SIZES:
            pretraining(case, arguments.rounds)
            continue
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            ours, plain = pool.map(loss_memory, (True, False))
        row(
            "the loss's peak memory, GiB",
            f"{ours:.2f} against {plain:.2f}",
            "half",
            2 * ours <= plain,
        )
