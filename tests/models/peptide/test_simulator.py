import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.reference import peptide as plain
from lit_optim.models.peptide import Preprocessing, Stage
from lit_optim.models.peptide.gaps import gap_features, with_hidden_peak
from lit_optim.models.peptide.residues import EOS, PROTON, SOS, STANDARD_RESIDUES, ResidueTable
from lit_optim.models.peptide.simulator import CURRICULUM, Simulator

TABLE = ResidueTable(STANDARD_RESIDUES)
WHOLE = Preprocessing(min_mz=0, max_mz=1e4, precursor_window_da=0, min_intensity=0, max_peaks=500)


def simulate(stage, size, seed=0, preprocessing=WHOLE):
    return Simulator(TABLE, preprocessing)(stage, size, torch.Generator().manual_seed(seed))


def peptide(batch, row):
    return [token for token in batch.targets[row].tolist() if token > EOS]


def peaks(batch, row):
    return sorted(batch.spectra.mz[row, batch.spectra.mask[row]].tolist())


@given(st.integers(0, 10**6))
def test_clean_spectra_hold_exactly_the_b_and_y_ions(seed):
    batch = simulate(Stage(), 3, seed)
    for row in range(3):
        tokens = peptide(batch, row)
        assert batch.targets[row, : len(tokens) + 2].tolist() == [SOS, *tokens, EOS]
        b, y = plain.fragments(tokens)
        assert peaks(batch, row) == pytest.approx(sorted(b + y), abs=1e-3)


def test_a_ions_and_neutral_losses():
    batch = simulate(Stage(a_ions=True, neutral_losses=True), 8)
    for row in range(8):
        tokens = peptide(batch, row)
        letters = [TABLE.names[token][0] for token in tokens]
        expected = []
        for cut, (b, y) in enumerate(zip(*plain.fragments(tokens), strict=True), 1):
            expected += [b, y, b - 27.99491]
            for ion, part in ((b, letters[:cut]), (y, letters[cut:])):
                expected += [ion - 18.01056] * bool(set(part) & set("STED"))
                expected += [ion - 17.02655] * bool(set(part) & set("RKNQ"))
        assert peaks(batch, row) == pytest.approx(sorted(expected), abs=1e-3)


def test_noisy_spectra_match_the_plain_simulator_in_distribution():
    plain.random.seed(0)
    *expected, _ = torch.utils.data.default_collate(
        [plain.simulate(CURRICULUM[-1]) for _ in range(3000)]
    )
    actual = simulate(CURRICULUM[-1], 3000, preprocessing=Preprocessing()).spectra
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.sum().item() == pytest.approx(theirs.sum().item(), rel=0.025)


@given(st.integers(0, 10**6), st.integers(20, 300))
def test_preprocessing_equals_the_plain_loop(seed, count):
    mz, intensity = torch.rand(2, 1, count, generator=torch.Generator().manual_seed(seed)).double()
    mz, intensity = 2200 * mz, intensity**8
    spectra = Preprocessing().apply(mz, intensity, mz[:, 0] + 1, torch.tensor([2]))
    expected = plain.preprocess(
        zip(mz[0].tolist(), intensity[0].tolist(), strict=True), mz[0, 0] + 1
    )
    actual = torch.stack([spectra.mz, spectra.intensity], -1)[spectra.mask]
    torch.testing.assert_close(actual, torch.tensor(expected))


def test_gap_features_name_each_residue_and_its_place():
    batch = simulate(Stage(), 4)
    features = gap_features(batch.spectra, TABLE.masses[4:])
    for row in range(4):
        tokens = peptide(batch, row)
        for place, ion in enumerate(plain.fragments(tokens)[0]):
            own = features[row, (batch.spectra.mz[row] - ion).abs().argmin()]
            rungs, gaps = own[9:57].view(12, 2, 2)[..., 0], own[57:].view(20, 2, 2)[..., 0]
            found = [own[0], rungs[place, 0], rungs[len(tokens) - 2 - place, 1]]
            found += [gaps[tokens[place] - 4, 0], gaps[tokens[place + 1] - 4, 1]]
            assert min(found) > 0.9


def test_the_cleavage_under_the_precursor_is_recovered():
    batch = simulate(Stage(), 2000, preprocessing=Preprocessing())
    hidden = 2 * (batch.targets > EOS).sum(1) - 2 - batch.spectra.mask.sum(1) == 2
    hidden &= batch.spectra.charge == 2
    added = with_hidden_peak(batch.spectra, TABLE.masses[4:])
    assert hidden.sum() > 20
    assert added.mask[hidden, -1].float().mean() > 0.8
    middle = batch.spectra.precursor_mass / 2 + PROTON
    assert (added.mz[:, -1] - middle)[added.mask[:, -1]].abs().max() <= 2.001
