import json
from pathlib import Path

import pytest
import torch

from lit_optim.callbacks import LastCheckpoint
from lit_optim.cli import main
from lit_optim.errors import InputError
from lit_optim.models.latent_prompt import QuestionData, evaluation
from lit_optim.models.latent_prompt.module import _partners
from tests.helpers import assert_identical, make_trainer, on_two_ranks, weights
from tests.models.latent_prompt.tiny import SMALL, attached, files, ragged, tiny

LAST = "lightning_logs/version_0/checkpoints/last.ckpt"


def test_fit_test_and_predict_from_the_command_line(folder, capsys):
    settings = SMALL | {"models": [str(folder / "chat")], "anchor": "Reply", "bos": True}
    flags = [f"--model.{name}={value}" for name, value in settings.items()]
    flags += [
        f"--data.{name}_path={ragged(f'{name}.jsonl', 4)}" for name in ("train", "val", "test")
    ]
    main(["fit", "--config=latent_prompt", *flags, "--trainer.max_steps=2"])
    stored = torch.load(LAST, weights_only=True)
    assert {key.partition(".")[0] for key in stored["state_dict"]} == {"encoder", "adapters"}
    assert stored["state_dict"]["adapters.0.embedding_rms"] > 0

    main(["test", "--ckpt_path", LAST])
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("chat ")]
    kinds = ["text", "latent", "other latent", "token budget", "question alone", "anchor alone"]
    assert all(kind in line for kind, line in zip(kinds, lines, strict=True))
    assert lines[1].endswith(" 96")

    Path("new.jsonl").write_text('{"context": "The pet is cat.", "question": "=Who?"}')
    main(["predict", "--ckpt_path", LAST, "--data.predict_path=new.jsonl", "--output=out.jsonl"])
    row = json.loads(Path("out.jsonl").read_text())
    assert (row["question"], list(row["answers"])) == ("=Who?", ["chat"])


def test_resuming_is_exact_and_the_frozen_models_stay_as_they_are(folder, device):
    class Stop(LastCheckpoint):
        def on_train_batch_end(self, trainer, *args):
            trainer.should_stop = trainer.global_step == 2
            super().on_train_batch_end(trainer, *args)

    def fit(*callbacks, ckpt_path=None, **options):
        model = tiny(folder, learning_rate=1e-2, **options)
        trainer = make_trainer(*callbacks, max_steps=5, limit_val_batches=0)
        trainer.fit(model, files(max_tokens=300), ckpt_path=ckpt_path)
        return model

    whole = fit()
    fit(Stop())
    last = str(next(Path().rglob("last.ckpt")))
    torch.testing.assert_close(weights(fit(ckpt_path=last)), weights(whole))
    untouched = tiny(folder)
    attached(untouched, files())
    for frozen, fresh in zip(whole.train().language_models, untouched.language_models, strict=True):
        assert not any(part.training for part in frozen.model.modules())
        assert_identical(weights(frozen.model), weights(fresh.model))
    with pytest.raises(InputError, match="anchor"):
        fit(ckpt_path=last, anchor="Reply:")


def results_of_test(folder, batch_size):
    model = tiny(folder, ["base"], text_encoder=str(folder / "encoder"))

    make_trainer().test(model, QuestionData(batch_size, test_path="five.jsonl"), verbose=False)
    return model.results


@pytest.mark.slow
def test_scores_depend_on_neither_batches_nor_ranks(folder):
    ragged("five.jsonl", 5)
    expected = results_of_test(folder, 1)
    for results in (results_of_test(folder, 4), *on_two_ranks(results_of_test, folder, 2)):
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=0)


def test_answers_and_likelihoods_equal_those_of_transformers(folder, device):
    model = tiny(folder, ["chat"])
    split, (frozen,), (template,) = attached(model, files()), model.language_models, model.templates
    texts = [template.framed(template.full_text(x)) for x in split.tokens[0][:3]]
    targets = [x.answer for x in split.tokens[0][:3]]
    prompts = [frozen.embed(torch.tensor(text, device=device)) for text in texts]
    written = evaluation.answers(frozen, template, prompts)
    forced = evaluation.likelihoods(frozen, prompts, targets)
    for text, target, answer, (nats, count, _) in zip(texts, targets, written, forced, strict=True):
        ids, labels = torch.tensor([[text + target], [[-100] * len(text) + target]], device=device)
        assert nats / count == pytest.approx(float(frozen.model(ids, labels=labels).loss), rel=1e-4)
        tokens = frozen.model.generate(ids[:, : len(text)], max_new_tokens=33)[0, len(text) :]
        assert answer == template.spell(tokens).strip().partition("\n")[0].strip()


def test_every_example_gets_anothers_latent():
    assert sorted(_partners(9).tolist()) == list(range(9))
    assert (_partners(9) != torch.arange(9)).all()
