from pathlib import Path

import pytest
import torch

from lit_optim.errors import InputError
from lit_optim.models.peptide import LadderSequencer, PeptideData, Preprocessing, Stage
from lit_optim.models.peptide.digest import digest
from lit_optim.models.peptide.evidence import BINS_PER_DA
from lit_optim.models.peptide.realistic import RealisticSimulator
from lit_optim.models.peptide.residues import ISOTOPE, UNK, WATER
from lit_optim.models.peptide.simulator import fragment_masses
from lit_optim.models.peptide.spectrum_set import select
from lit_optim.training.batches import copied
from lit_optim.training.loading import seeded_generator
from tests.helpers import assert_identical, make_trainer, weights


def simulated(model, size, peptides=None, seed=0):
    simulator = RealisticSimulator(model.table, Preprocessing(max_peaks=150), 30, peptides)
    return simulator(size, seeded_generator(seed))


def test_realistic_spectra():
    model = LadderSequencer(width=8)
    batch = simulated(model, 600)
    assert_identical(simulated(model, 600), batch)
    spectra, masses = batch.spectra, model.masses[batch.targets]
    peptides = [model.table.spell(row) for row in batch.targets.tolist()]
    assert set(spectra.charge.tolist()) == {2, 3, 4}
    assert 0.9 < sum(peptide[-1] in "KR" for peptide in peptides) / 600 < 1
    assert all(name in "".join(peptides) for name in ("M[Ox", "N[Deam", "C[Carb", "[Acetyl]-"))
    assert not model.table.terminal[batch.targets[:, 2:]].any()

    excess = spectra.precursor_mass - masses.sum(1) - WATER
    isotopes = (excess / ISOTOPE).round()
    assert 0.02 < isotopes.mean() < 0.12
    assert ((excess - isotopes * ISOTOPE).abs() < 50e-6 * spectra.precursor_mass).all()
    y, bonds = fragment_masses(masses)[1][:, 1:-1], batch.targets[:, 2:] >= UNK
    for ions, low, high in ((y, 0.55, 0.9), (y + ISOTOPE, 0.1, 0.5), (y + 7.5, 0, 0.03)):
        seen = (ions[..., None] - spectra.mz[:, None]).abs().amin(2) < 0.03
        assert low < seen[bonds].float().mean() < high


def test_a_fasta_file_as_people_save_it():
    Path("é a.fasta").write_text(
        "\ufeff>one K\r\nmaaaakpgg gr\r\n;note\r\nSSSSSIK*\r\n\r\n>two\r\nTTTXTTK"
    )
    peptides = digest("é a.fasta", 20)
    found = [bytes(row.tolist()).rstrip(b"\0") for row in peptides]
    assert found == [b"MAAAAKPGGGR", b"MAAAAKPGGGRSSSSSLK", b"SSSSSLK"]
    model = LadderSequencer(width=8)
    targets = simulated(model, 20, peptides[1:]).targets
    assert all("SSSSSLK" in model.table.spell(row) for row in targets.tolist())
    Path("plain.txt").write_text("MAAAAK")
    with pytest.raises(InputError, match="must be a FASTA"):
        digest("plain.txt", 20)


def test_the_table_finds_the_nearest_peak():
    model = LadderSequencer(width=8)
    spectra = simulated(model, 5).spectra
    queries = spectra.mz + torch.randn_like(spectra.mz)
    peaks = model.network.proposer.evidence.peaks(spectra)
    _, error = peaks.find(torch.arange(5)[:, None], queries)
    nearest = (queries[..., None] - spectra.mz.where(spectra.mask, 1e6)[:, None]).abs().amin(2)
    assert (error.abs() - nearest)[spectra.mask].abs().max() <= 1 / BINS_PER_DA + 1e-3


def test_answers_fit_the_precursor_whatever_the_batch(device):
    model = LadderSequencer(width=8).to(device)
    batch = simulated(model, 5)
    batch.spectra.precursor_mass[4] = 20_000
    with torch.no_grad():
        together = model.sequence(copied(batch, device).spectra)
        alone = [
            model.sequence(copied(select(batch, row), device).spectra)
            for row in torch.arange(5)[:, None]
        ]
    torch.testing.assert_close(
        list(together),
        list(map(torch.cat, zip(*alone, strict=True))),
        equal_nan=True,
        rtol=1e-3,
        atol=1e-4,
    )
    assert (together.mass_error_ppm[:4].abs() <= 50.1).all()
    assert (together.score[4], model.table.spell(together.tokens[4].tolist())) == (-1, "")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_every_weight_learns_even_where_the_search_finds_nothing(precision, device):
    model = LadderSequencer(width=8).to(device)
    batch = copied(simulated(model, 4), device)
    batch.spectra.precursor_mass[:2] = 20_000
    with torch.autocast(device.type, torch.bfloat16, enabled=precision != "32-true"):
        loss = model.losses(batch)["loss"]
    loss.backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.slow
def test_it_learns_noisy_spectra_and_scores_right_answers_higher():
    stage = Stage(max_length=10, noise_peaks=8, dropped=0.15, mass_error_ppm=15)
    trainer = make_trainer(max_steps=150, limit_val_batches=0)
    model, data = (
        LadderSequencer(width=32, warmup_steps=10),
        PeptideData(curriculum=[stage], eval_size=300),
    )
    trainer.fit(model, data)
    (scores,) = trainer.test(model, data, verbose=False)
    assert scores["test/seq_acc"] > 0.6
    assert scores["test/precision_coverage_area"] > scores["test/peptide_recall"] + 0.08


def test_fine_tuning_starts_from_a_checkpoint_and_may_add_residues():
    model = LadderSequencer(width=8, preprocessing=Preprocessing(max_peaks=150))
    trainer = make_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(model, PeptideData(4, simulator="realistic"))
    trainer.save_checkpoint("first.ckpt")
    assert_identical(weights(LadderSequencer(pretrained="first.ckpt")), weights(model))
    tuned = LadderSequencer(pretrained="first.ckpt", residues={"S[Phospho]": 166.998359})
    assert tuned.preprocessing.max_peaks == 150
    assert tuned.table.names == [*model.table.names, "S[Phospho]"]
    assert_identical(tuned.network.ranker.residue.weight[:-1], model.network.ranker.residue.weight)
