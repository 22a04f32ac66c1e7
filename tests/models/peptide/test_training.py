import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

from benchmarks.reference.peptide import fragments
from lit_optim.callbacks import EMA, Compile, LastCheckpoint, ThroughputLogger
from lit_optim.errors import InputError
from lit_optim.models.peptide import PeptideData, PeptideSequencer, Preprocessing, Stage
from tests.helpers import TINY_PEPTIDE, Hooks, assert_identical, make_trainer, on_two_ranks, weights

CURRICULUM = [Stage(3, 4, 5), Stage(3, 4, 7, 2, 0.1, 5.0, spectrum_loss=0.1)]


def write_mgf(count=10):
    blocks = []
    for n in range(count):
        b, y = fragments([4 + n, 5, 6, 7, 8])
        peaks = "".join(f"{mz} 1\n" for mz in b + y)
        label = "GASPVTLNDQKE"[n % 12] + "M[Oxidation]SPV"
        blocks.append(f"BEGIN IONS\nPEPMASS=700\nCHARGE=2+\nSEQ={label}\n{peaks}END IONS\n")
    Path("a.mgf").write_text("".join(blocks))
    return "a.mgf"


def fit(data, options, *callbacks, ckpt_path=None, seed=0):
    pl.seed_everything(seed, verbose=False)
    model = PeptideSequencer(**TINY_PEPTIDE, optimizer="muon")
    callbacks = (EMA(), ThroughputLogger(mfu=False), LastCheckpoint(), *callbacks)
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(model, PeptideData(4, eval_size=4, **data), ckpt_path=ckpt_path, weights_only=True)
    return weights(model), trainer.global_step, trainer.callback_metrics["throughput/samples"]


def interrupt_at(step, hook="on_train_batch_start"):
    sent = []

    def send(trainer, *_):
        if trainer.global_step == step and not sent:
            sent.append(step)
            signal.raise_signal(signal.SIGINT)

    return Hooks(**{hook: send})


STEPS = {"max_steps": 6, "val_check_interval": 2, "check_val_every_n_epoch": None}
SCENARIOS = {
    "curriculum": ({"curriculum": CURRICULUM}, STEPS),
    "workers": ({"curriculum": CURRICULUM, "num_workers": 2}, {"max_steps": 6}),
    "accumulation": ({"curriculum": CURRICULUM}, STEPS | {"accumulate_grad_batches": 3}),
    "file": ({"train_path": "a.mgf"}, {"max_steps": 6}),
    "epochs": ({"train_path": "a.mgf", "val_path": "a.mgf"}, {"max_epochs": 3}),
    "validated epochs and steps": (
        {"train_path": "a.mgf", "val_path": "a.mgf"},
        {"max_epochs": 3, "max_steps": 8},
    ),
    "epochs and steps": ({"train_path": "a.mgf"}, {"max_epochs": 3, "max_steps": 7}),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_run_stopped_at_every_step_ends_bit_identical(scenario):
    write_mgf()
    data, options = SCENARIOS[scenario]
    expected = fit(data, options)
    path = None
    for step in range(expected[1] - 2):
        with pytest.raises(SystemExit):
            fit(data, options, interrupt_at(step), ckpt_path=path, seed=step)
        path = "checkpoints/last.ckpt"
    assert_identical(fit(data, options, ckpt_path=path, seed=99), expected)


@pytest.mark.parametrize(("scenario", "step"), [("curriculum", 2), ("epochs", 3)])
def test_a_run_stopped_in_validation_ends_bit_identical(scenario, step):
    write_mgf()
    expected = fit(*SCENARIOS[scenario])
    with pytest.raises(SystemExit):
        fit(*SCENARIOS[scenario], interrupt_at(step, "on_validation_batch_end"))
    assert_identical(fit(*SCENARIOS[scenario], ckpt_path="checkpoints/last.ckpt"), expected)


def test_workers_follow_the_curriculum_and_change_nothing():
    seen = {0: [], 2: []}
    for workers, batches in seen.items():
        watch = Hooks(on_train_batch_start=lambda t, m, batch, i, to=batches: to.append(batch))
        fit({"curriculum": CURRICULUM, "num_workers": workers}, {"max_steps": 6}, watch)
    assert_identical(seen[2], seen[0])
    assert [batch.targets.shape[1] for batch in seen[0]] == [7, 7, 7, 9, 9, 9]
    assert len({batch.spectra.mz.sum().item() for batch in seen[0]}) == 6


def test_the_checkpoint_holds_the_table_the_slots_and_the_preprocessing():
    model = PeptideSequencer(**TINY_PEPTIDE, preprocessing=Preprocessing(max_peaks=7))
    data = PeptideData(4, Path(write_mgf()), curriculum=CURRICULUM)
    make_trainer(LastCheckpoint(), max_steps=2).fit(model, data)
    loaded = PeptideSequencer.load_from_checkpoint("checkpoints/last.ckpt", weights_only=True)
    assert (loaded.slots, loaded.preprocessing.max_peaks) == (7, 7)
    assert loaded.table.names[-1] == "M[Oxidation]"
    assert_identical(weights(loaded), weights(model))


def test_true_half_precision_is_refused():
    with pytest.raises(InputError, match="masses need float32"):
        fit({}, {"max_steps": 1, "precision": "bf16-true"})


def resume_and_evaluate():
    data, options = SCENARIOS["curriculum"]
    expected = fit(data, options)
    with pytest.raises(SystemExit):
        fit(data, options, interrupt_at(2))
    assert_identical(fit(data, options, ckpt_path="checkpoints/last.ckpt"), expected)
    return expected, *evaluate("two.tsv")


def evaluate(output):
    model = PeptideSequencer.load_from_checkpoint("checkpoints/last.ckpt", weights_only=True)
    data = PeptideData(4, curriculum=CURRICULUM, eval_size=11)
    scores = make_trainer().test(model, data, verbose=False)[0]
    trainer = make_trainer(model.prediction_writer(output))
    trainer.predict(model, data)
    trainer.strategy.barrier()
    return scores, Path(output).read_text()


def test_two_ranks_resume_and_count_each_row_once():
    first, second = on_two_ranks(resume_and_evaluate)
    assert_identical(first[0], second[0])
    scores, predictions = evaluate("one.tsv")
    assert first[1] == pytest.approx(scores)
    assert first[2] == predictions


@pytest.mark.slow
def test_a_compiled_run_resumes_bit_identical():
    def run(*callbacks, **resume):
        data, options = SCENARIOS["curriculum"]
        compiler = Compile(["network.core"], start_step=1, dynamic=False)
        result = fit(data, options, compiler, *callbacks, **resume)
        assert compiler.graphs
        return result

    expected = run()
    with pytest.raises(SystemExit):
        run(interrupt_at(1))
    assert_identical(run(ckpt_path="checkpoints/last.ckpt"), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_cuda_graphs_across_a_stage_boundary(precision):
    options = {"accelerator": "cuda", "devices": 1, "precision": precision, "gradient_clip_val": 1}
    compiler = Compile(["network.core"], start_step=1, dynamic=False, mode="reduce-overhead")
    trained, *_ = fit({"curriculum": CURRICULUM}, STEPS | options | {"max_steps": 12}, compiler)
    assert compiler.graphs
    assert all(torch.isfinite(tensor).all() for tensor in trained.values())
