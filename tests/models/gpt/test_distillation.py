from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from lit_optim.callbacks import LastCheckpoint
from lit_optim.cli import main
from lit_optim.errors import InputError
from lit_optim.models.gpt import GPT, TextData, loss
from tests.helpers import Hooks, make_trainer


def fit(model, folder, *callbacks):
    Path("text.txt").write_text("".join(f"{n} is {n * n}. " for n in range(99)))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    trainer = make_trainer(LastCheckpoint(), *callbacks, max_steps=1, default_root_dir=folder)
    trainer.fit(model, TextData("text.txt", batch_size=2))
    return f"{folder}/checkpoints/last.ckpt"


def test_a_student_has_the_plain_loss_and_drafts_for_its_teacher(device, monkeypatch, capsys):
    monkeypatch.setattr(loss, "_chunk_tokens", lambda _: 24)
    teacher, losses = GPT(depth=2, width=16, vocab_size=280, context=32), []
    path = fit(teacher, "teacher")

    def compare(trainer, student, batch, index):
        ours, theirs = (x.to(device)(batch.input_ids).flatten(0, 1) for x in (student, teacher))
        plain = 0.3 * F.cross_entropy(ours, batch.targets.flatten())
        plain += 0.7 * F.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="batchmean")
        monkeypatch.setattr(student, "log_dict", lambda *_, **__: None)
        for value in (student.training_step(batch), plain):
            losses.append((value, torch.autograd.grad(value, list(student.parameters()))))

    student = GPT(depth=1, width=8, teacher=path)
    draft = fit(student, "student", Hooks(on_train_batch_start=compare))
    torch.testing.assert_close(*losses, atol=1e-4, rtol=1e-3)
    assert student.tokenizer.definition == teacher.tokenizer.definition
    assert "network.blocks.1.out.weight" not in torch.load(draft)["state_dict"]

    outputs = []
    for flags in ([], ["--draft", draft]):
        capsys.readouterr()
        main(["generate", "--ckpt_path", path, "--temperature=0", *flags])
        outputs.append(capsys.readouterr())
    assert outputs[0].out == outputs[1].out
    assert "of guesses accepted" in outputs[1].err
    Path(path).unlink()
    main(["validate", "--ckpt_path", draft])
    with pytest.raises(InputError, match="no checkpoint file"):
        fit(GPT(depth=1, teacher=path), "other")
