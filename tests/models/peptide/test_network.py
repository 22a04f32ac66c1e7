import re

import pytest
import torch
import torch.nn.functional as F

from benchmarks.reference import peptide as plain
from lit_optim.models.peptide import PeptideSequencer
from lit_optim.models.peptide.decoding import decode
from lit_optim.models.peptide.losses import refinement_loss, spectrum_loss
from lit_optim.models.peptide.metrics import SequencingAccuracy
from lit_optim.models.peptide.residues import EOS, PAD, USUAL_RESIDUES
from lit_optim.models.peptide.simulator import CURRICULUM, Simulator
from lit_optim.models.peptide.spectra import Spectra
from tests.helpers import TINY_PEPTIDE

RENAMES = [
    (r"^encoder\.layers\.(\d)\.feed_forward\.0", r"encoder.\1.norm2"),
    (r"^(encoder|core)\.layers", r"\1"),
    (r"^(encoder|core)\.norm", r"\1_norm"),
    (r"^encoder\.(?=\D)", ""),
    (r"cross_attention\.norm", "norm2"),
    (r"cross_attention\.out", "multihead_attn.out_proj"),
    (r"cross_attention\.(query|kv)\.", "multihead_attn.in_proj_"),
    (r"attention\.norm", "norm1"),
    (r"attention\.out", "self_attn.out_proj"),
    (r"attention\.qkv\.", "self_attn.in_proj_"),
    (r"feed_forward\.0", "norm3"),
    (r"feed_forward\.1", "linear1"),
    (r"feed_forward\.3", "linear2"),
]


def as_plain(tensors):
    joined = {}
    for name, tensor in tensors.items():
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        joined[name] = torch.cat([joined[name], tensor]) if name in joined else tensor
    return joined


def batch_for(model, size=3, stage=CURRICULUM[-1]):
    return Simulator(model.table, model.preprocessing)(stage, size, torch.Generator())


def padded(spectra, peaks=100):
    return Spectra(*(F.pad(x, (0, peaks - x.shape[1])) if x.ndim == 2 else x for x in spectra))


def test_parameter_count():
    assert sum(p.numel() for p in PeptideSequencer().parameters()) == 3_715_344


def test_logits_and_gradients_equal_the_plain_reference():
    model = PeptideSequencer(width=48, hidden=32, dropout=0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    reference = plain.PlainSequencer(width=48, hidden=32, dropout=0)
    reference.load_state_dict(as_plain(model.network.state_dict()))
    batch = batch_for(model)
    inputs = padded(batch.spectra)

    guesses = reference(*inputs, slots=20)
    torch.testing.assert_close(
        model.network(batch.spectra, 20), torch.stack(guesses), atol=1e-4, rtol=0
    )
    expected = plain.weighted(plain.step_losses(guesses, batch.targets))
    expected = expected + 0.15 * plain.spectrum_loss(
        guesses[-1], batch.targets, inputs.mz, inputs.mask
    )
    loss = model.losses(batch)["loss"]
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    torch.testing.assert_close(
        as_plain({name: p.grad for name, p in model.network.named_parameters()}),
        {name: p.grad for name, p in reference.named_parameters()},
        atol=2e-4,
        rtol=1e-3,
    )


@pytest.mark.parametrize("mass_gaps", [False, True])
def test_a_row_ignores_its_companions_and_its_padding(mass_gaps):
    model = PeptideSequencer(**TINY_PEPTIDE, mass_gaps=mass_gaps).eval()
    spectra = batch_for(model, 5).spectra
    together = model(padded(spectra))
    for row in range(5):
        alone = padded(Spectra(*(x[row, None] for x in spectra)), int(spectra.mask[row].sum()))
        torch.testing.assert_close(model(alone)[:, 0], together[:, row], atol=1e-5, rtol=0)


@pytest.mark.parametrize("mass_gaps", [False, True])
def test_a_step_reads_nothing_from_the_device(mass_gaps):
    model = PeptideSequencer(**TINY_PEPTIDE, mass_gaps=mass_gaps)
    batch = model.transfer_batch_to_device(batch_for(model), torch.device("meta"), 0)
    model.to("meta").losses(batch)["loss"].backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_masses_stay_exact_under_autocast():
    model = PeptideSequencer(**TINY_PEPTIDE)
    batch, logits = batch_for(model), torch.randn(3, 20, 24)

    def exact():
        loss = spectrum_loss(logits, batch.targets, batch.spectra, model.masses)
        return loss, model.network.encoder.peak_mass(batch.spectra.mz)

    with torch.autocast("cpu", torch.bfloat16):
        mixed = exact()
    torch.testing.assert_close(mixed, exact(), rtol=0, atol=0)


def test_the_spectrum_loss_punishes_a_prediction_that_matches_nothing():
    model = PeptideSequencer(**TINY_PEPTIDE)
    batch = batch_for(model, 8, CURRICULUM[0])
    right, wrong = (
        spectrum_loss(50.0 * F.one_hot(tokens, 24), batch.targets, batch.spectra, model.masses)
        for tokens in (batch.targets, torch.full_like(batch.targets, model.table.tokens["W"]))
    )
    assert right < 0.3
    assert wrong > 2


@pytest.mark.parametrize(
    ("weighting", "weights"),
    [("linear", [1, 2]), ("uniform", [1, 1]), ("exponential", [1.648721, 2.718282])],
)
def test_step_weighting(weighting, weights):
    logits, targets = torch.randn(2, 3, 5, 24), torch.randint(24, (3, 5))
    first, second = plain.step_losses(logits, targets)
    expected = (weights[0] * first + weights[1] * second) / sum(weights)
    torch.testing.assert_close(refinement_loss(logits, targets, weighting), expected)


def test_accuracy_follows_the_models_own_stop():
    model = PeptideSequencer(**TINY_PEPTIDE)
    batch = batch_for(model, 4, CURRICULUM[0])
    guess = F.pad(batch.targets, (0, 2))
    guess[guess == PAD] = 5  # whatever follows a stop is ignored
    stop = int((guess[0] == EOS).nonzero())
    guess[0, stop : stop + 2] = torch.tensor([4, EOS])  # one glycine too many
    peptides = decode(50.0 * F.one_hot(guess, 24)[None], batch.spectra.precursor_mass, model.table)
    scores = SequencingAccuracy(1)(peptides, batch)
    assert (scores["token_acc"], scores["seq_acc"]) == (1, 0.75)
    assert peptides.mass_error_ppm[0, 1:].abs().max() < 1
    extra = 1e6 * 57.021464 / batch.spectra.precursor_mass[0]
    assert peptides.mass_error_ppm[0, 0] == pytest.approx(float(extra), rel=1e-4)


def test_any_logits_decode_to_a_readable_peptide():
    table = PeptideSequencer(**TINY_PEPTIDE, residues=USUAL_RESIDUES).table
    peptides = decode(3 * torch.randn(300, 9, len(table)), torch.ones(300), table)
    for tokens in peptides.tokens.tolist():
        text = table.spell(tokens)
        assert table.encode(table.parse(text)) == [token for token in tokens if token != PAD]


def test_adding_residues_keeps_the_weights():
    model = PeptideSequencer(**TINY_PEPTIDE, mass_gaps=True)
    before = model.network.head.weight.clone()
    model.add_residues({"M[Oxidation]": 147.0354})
    assert model.network.head.out_features == 25
    assert torch.equal(model.network.head.weight[:24], before)
