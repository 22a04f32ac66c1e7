import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lit_optim.callbacks import LastCheckpoint
from lit_optim.cli import main
from lit_optim.models.gpt import GPT, ChatData, TextData
from tests.helpers import Hooks, assert_identical, make_trainer, on_two_ranks, weights

SHAPE = {"depth": 1, "width": 16, "vocab_size": 280, "context": 64}
CHATS = [["one " * (1 + n % 3), "two é" * (1 + n % 5), *["more", "no"] * (n % 2)] for n in range(9)]


@pytest.fixture(autouse=True)
def files():
    roles = ["user", "assistant"] * 2
    messages = [
        [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
        for turns in [*CHATS, ["xy " * 99, "z"]]
    ]
    Path("chats.jsonl").write_text("\n".join(json.dumps({"messages": m}) for m in messages))
    Path("text.txt").write_text("".join(f"{n} é is {n * n}. " for n in range(99)), "utf-8")


def randomized():
    torch.manual_seed(0)
    model = GPT(**SHAPE)
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    return model


def unpacked_nats(model):
    """Each conversation alone, through the plain loss."""
    nats, targets = [], []
    for turns in CHATS:
        tokens, supervised = map(
            torch.tensor, model.tokenizer.conversation(model.tokenizer.plain(turns))
        )
        targets.append(tokens[supervised])
        logits = model(tokens[None, :-1])[0, supervised[1:]]
        nats.append(F.cross_entropy(logits, targets[-1], reduction="none"))
    return torch.cat(nats), torch.cat(targets)


def packed_and_unpacked(batch_size, accumulation):
    model, seen = randomized(), []
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0)
    keep = Hooks(
        on_before_optimizer_step=lambda *_: seen.append([w.grad.cpu() for w in model.parameters()])
    )
    trainer = make_trainer(keep, accumulate_grad_batches=accumulation)
    trainer.fit(model, ChatData("chats.jsonl", "chats.jsonl", batch_size=batch_size))
    nats, targets = unpacked_nats(model)
    text = targets < 280 - 9
    size = sum(len(turn.encode()) for turns in CHATS for turn in turns[1::2])
    expected = [nats.mean(), nats[text].sum() / math.log(2) / size]
    logged = [trainer.callback_metrics[key].cpu().float() for key in ("val/loss", "val/bpb")]
    gradients = list(torch.autograd.grad(nats.mean(), [*model.parameters()]))
    return (seen, logged), ([gradients], [value.detach() for value in expected])


@pytest.mark.parametrize(("batch_size", "accumulation"), [(8, 1), (1, 8), (3, 4)])
def test_the_packed_loss_equals_the_unpacked(batch_size, accumulation, device, capsys):
    torch.testing.assert_close(*packed_and_unpacked(batch_size, accumulation), atol=1e-4, rtol=1e-3)
    assert "9 conversations. 1 more are over 64 tokens long" in capsys.readouterr().out


def test_the_packed_loss_equals_the_unpacked_on_two_ranks():
    for results in on_two_ranks(packed_and_unpacked, 2, 3):
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["text", "chat"])
def test_a_resumed_run_ends_as_an_unbroken_one(kind):
    def fit(*callbacks, **options):
        model = randomized()
        data = (
            TextData("text.txt", batch_size=2)
            if kind == "text"
            else ChatData("chats.jsonl", batch_size=1, length=40)
        )
        limit = {"max_steps": 7} if kind == "text" else {"max_epochs": 3}
        trainer = make_trainer(LastCheckpoint(), *callbacks, accumulate_grad_batches=2, **limit)
        trainer.fit(model, data, **options)
        return weights(model)

    saver = ModelCheckpoint(filename="{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fit(saver)
    for step in (2, 3):
        assert_identical(fit(ckpt_path=f"checkpoints/step={step}.ckpt"), whole)


def test_the_text_goes_on_at_the_same_row_with_another_batch_size():
    def rows(batch_size, steps, **options):
        seen = []
        keep = Hooks(on_train_batch_start=lambda _, __, batch, ___: seen.append(batch.input_ids))
        data = TextData("text.txt", batch_size=batch_size)
        make_trainer(keep, LastCheckpoint(), max_steps=steps).fit(randomized(), data, **options)
        return seen

    parts = rows(3, 2) + rows(2, 5, ckpt_path="checkpoints/last.ckpt")
    assert_identical(torch.cat(parts), rows(12, 1)[0])


def test_from_text_to_a_chat_through_the_command_line(capsys):
    def run(*args):
        capsys.readouterr()
        main(list(args))
        return capsys.readouterr().out

    plain = ["--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"]
    small = ["--model.depth=1", "--model.width=32", "--model.vocab_size=300", "--data.length=32"]
    first, second = (f"lightning_logs/version_{n}/checkpoints/last.ckpt" for n in (0, 1))
    run(
        "fit",
        "--config=gpt_quick",
        "--data.train_path=text.txt",
        "--trainer.max_steps=5",
        *small,
        *plain,
    )
    sample = ["generate", f"--ckpt_path={first}", "--prompt=7 é", "--max_new_tokens=5", "--seed=0"]
    several = run(*sample, "--num_samples=3")
    assert several.count("\n7 é") == 3 and several.startswith(f"--- 1\n{run(*sample)}")

    Path("a.csv").write_text("prompt,answer\n" + "ping,pong é\n" * 40, "utf-8")
    tuning = [f"--model.pretrained={first}", "--data.train_path=a.csv", "--model.rate_scale=1"]
    tuning += [
        "--trainer.callbacks=[]",
        "--trainer.max_epochs=25",
        "--trainer.check_val_every_n_epoch=25",
    ]
    run("fit", "--config=gpt_sft", *tuning, *plain)
    Path(first).unlink()
    assert (
        run("generate", f"--ckpt_path={second}", "--prompt=ping", "--temperature=0") == "pong é\n"
    )
    assert "test/bpb" in run("test", f"--ckpt_path={second}", "--data.test_path=a.csv", plain[1])
