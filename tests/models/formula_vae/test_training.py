import csv
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_optim.callbacks import LastCheckpoint, TrueARExactMatch
from lit_optim.cli import main
from lit_optim.models.formula_vae import FormulaData, FormulaVAE, decoding_task
from tests.helpers import Hooks, assert_identical, make_trainer, on_two_ranks, weights

TINY = {"width": 32, "depth": 1, "heads": 2, "latent": 8, "ordered": True}
METALS = ["Nb", "V", "Ta", "Mo", "W"]
FORMULAS = [f"{a}{n}{b}" for a in METALS for n in (2, 3, 5, 12) for b in ("Sn", "Ge", "Al", "Si")]
RUN = "lightning_logs/version_0"


@pytest.fixture(autouse=True)
def table():
    rows = "".join(f"{formula},{n % 20}\n" for n, formula in enumerate(FORMULAS))
    Path("table.csv").write_text(f"formula,tc\n{rows}CuOz,3\n")


def test_a_resumed_run_ends_as_an_unbroken_one():
    def fit(*callbacks, **options):
        torch.manual_seed(0)
        model = FormulaVAE(**TINY, reinforce_from=0.0, restart_epochs=1)
        model.teacher_forcing, model.best_exact_match = (1.0, 0.0) if options else (0.5, 0.25)
        trainer = make_trainer(LastCheckpoint(), *callbacks, max_epochs=2, gradient_clip_val=1)
        trainer.fit(model, FormulaData(32, "table.csv"), **options)
        return weights(model), model.best_exact_match

    whole = fit(ModelCheckpoint(filename="{step}", every_n_train_steps=1, save_top_k=-1))
    for step in (1, 2, 3):
        assert_identical(fit(ckpt_path=f"checkpoints/step={step}.ckpt"), whole)


def test_statistics_come_from_the_training_rows_and_gradients_are_clipped_apart(device):
    model, data, norms = FormulaVAE(**TINY), FormulaData(32, "table.csv"), []

    def measure(*_):
        decoding = [*model.memory.parameters(), *model.decoder.parameters()]
        for part in (model.encoder.parameters(), decoding):
            norms.append(float(torch.nn.utils.get_total_norm([x.grad for x in part])))

    trainer = make_trainer(Hooks(on_train_batch_end=measure), max_steps=1, gradient_clip_val=0.01)
    trainer.fit(model, data)
    assert norms == pytest.approx([0.01, 0.01], rel=1e-3)
    assert model.featurizer.mean[0] == pytest.approx(
        torch.tensor([x.tc for x in data.samples("train")]).mean()
    )


def test_a_run_that_is_bounded_by_steps_still_has_epochs():
    trainer = make_trainer(max_epochs=-1, max_steps=5)
    trainer.fit(FormulaVAE(**TINY), FormulaData(32, "table.csv"))
    assert trainer.current_epoch >= 2


def scores(epochs):
    torch.manual_seed(0)
    model = FormulaVAE(**TINY, reinforce_from=0.0)
    trainer = make_trainer(TrueARExactMatch(decoding_task), max_epochs=epochs)
    data = FormulaData(16, "table.csv", eval_batch_size=3)
    if not epochs:
        model.featurizer.fit(data.samples("train"))
        return trainer.validate(model, data, verbose=False)[0]
    trainer.fit(model, data)
    return weights(model)


def on_a_rank():
    return scores(0), scores(1)


@pytest.mark.slow
def test_two_ranks_count_each_row_once_and_stay_equal():
    first, second = on_two_ranks(on_a_rank)
    assert_identical(first, second)
    assert first[0] == pytest.approx(scores(0))


def test_from_a_table_to_new_formulas_through_the_command_line(capsys):
    def run(*args):
        capsys.readouterr()
        main(list(args))
        return capsys.readouterr().out

    plain = ["--trainer.enable_progress_bar=false", "--trainer.precision=32-true"]
    settings = TINY | {
        "scheduled_sampling": True,
        "reinforce_weight": 0.001,
        "learning_rate": 0.005,
    }
    flags = [f"--model.{name}={value}" for name, value in settings.items()]
    flags += [
        "--data.train_path=table.csv",
        "--data.batch_size=16",
        "--model.width=64",
        "--trainer.max_epochs=45",
    ]
    flags += ["--trainer.check_val_every_n_epoch=15", "--trainer.log_every_n_steps=5"]
    flags += ["--model.reinforce_from=0.1"]
    assert "REINFORCE starts" in run("fit", "--config=formula_vae_quick", *flags, *plain)
    assert "line 82: left out: a variable" in Path(RUN, "train_rows.txt").read_text()
    events = EventAccumulator(RUN).Reload()

    def values(tag):
        return [event.value for event in events.Scalars(tag)]

    assert values("val/ar_exact_match") == values("val/tf_exact_match") == values("val/exact_match")
    assert max(values("val/ar_exact_match")) > 0.3
    shares, ratios = values("train/exact_match"), values("train/teacher_forcing")
    assert ratios == pytest.approx([1, *(1 - share for share in shares[:-1])])
    assert max(values("train/reward")) > 50 and min(values("train/entropy")) > 0
    assert events.Tags()["images"] == ["val/latent_space"]
    assert "val/reconstructions/text_summary" in events.Tags()["tensors"]

    best = f"--ckpt_path={RUN}/checkpoints/best.ckpt"
    assert "test/ar_errors_1" in run("test", best, *plain)
    assert "was trained on" in run("test", best, "--data.test_path=table.csv", *plain)
    Path("asked.tsv").write_text("formula\ttc\nNb3Sn\t\nOz\t4\nV₂Ge\t\n", "utf-8")
    run("predict", best, "--data.predict_path=asked.tsv", "--output=out.tsv", *plain)
    rows = list(csv.reader(Path("out.tsv").read_text().splitlines(), delimiter="\t"))
    assert [row[:2] for row in rows[1:]] == [["2", "Nb3Sn1"], ["4", "V2Ge1"]]
    assert all(row[3] == str(int(row[1] == row[2])) for row in rows[1:])
    assert len(rows[0]) == len(rows[1]) == 4 + 8 + 192

    between = run("generate", best, "--prompt=Nb3Sn", "--towards=V2Ge", "--num_samples=2").split()
    assert [between[1], between[3]] == [row[2] for row in rows[1:]]
    near = ["generate", best, "--prompt=Nb3Sn", "--seed=1"]
    assert run(*near) == run(*near) != run(*near, "--spread=0")
    assert "Valid: 10 of 10. Distinct compositions: 1." in run(*near, "--spread=0")

    for message, args in {
        "would replace": ["predict", best, "--data.predict_path=asked.tsv", "--output=asked.tsv"],
        "a variable amount": ["generate", best, "--prompt=CuOz"],
        "cannot change": ["test", best, "--model.ordered=false"],
    }.items():
        with pytest.raises(SystemExit):
            run(*args)
        assert message in capsys.readouterr().err


def test_a_student_learns_its_teachers_probabilities(device):
    def fit(**options):
        torch.manual_seed(0)
        model = FormulaVAE(**TINY | {"dropout": 0.0} | options)
        trainer = make_trainer(LastCheckpoint(), max_steps=1, limit_val_batches=0)
        trainer.fit(model, FormulaData(8, "table.csv"))
        return weights(model), trainer.callback_metrics

    alone, _ = fit()
    fit(width=64)
    Path("checkpoints/last.ckpt").rename("teacher.ckpt")
    taught, logged = fit(teacher="teacher.ckpt")
    assert logged["train/distillation"] > 0
    assert taught.keys() == alone.keys()
    assert not torch.equal(taught["decoder.head.weight"], alone["decoder.head.weight"])
