import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from benchmarks.reference.formula_vae import PlainVAE, reward
from lit_optim.models.formula_vae import FormulaVAE, reinforce
from lit_optim.models.formula_vae.batches import Sample
from lit_optim.models.formula_vae.formulas import END, TOKENS, parse
from lit_optim.training.batches import copied
from tests.helpers import assert_identical

TINY = {"width": 32, "depth": 2, "heads": 2, "latent": 8}
TEXTS = ["MgB2", "La1.85Sr0.15CuO4", "Nb", "YBa2Cu3O6.93", "B4Mg2"]


def prepared(**settings):
    torch.manual_seed(0)
    model = FormulaVAE(**TINY, **{"dropout": 0.0, "reinforce_from": 0.0} | settings)
    samples = [Sample(parse(text), 10.0 * n, n) for n, text in enumerate(TEXTS)]
    model.featurizer.fit(samples)
    with torch.no_grad():
        model.decoder.head.bias[END] = 2.5
    return model, model.featurizer(samples)


def stacked(rows):
    return pad_sequence([torch.tensor(row) for row in rows], True, -100)


def listed(tokens):
    return [row[row >= 0].tolist() for row in tokens]


def test_the_full_model_has_the_specified_sizes():
    with torch.device("meta"):
        model = FormulaVAE()
    encoder, whole = (sum(x.numel() for x in part.parameters()) for part in (model.encoder, model))
    assert (encoder, whole - encoder) == (4_329_247, 102_796_948)


@pytest.mark.parametrize(("ordered", "checkpointing"), [(False, False), (True, True)])
@pytest.mark.parametrize("ratio", [1.0, 0.0])
def test_loss_and_gradients_equal_the_plain_reference(ordered, checkpointing, ratio, device):
    model, batch = prepared(ordered=ordered, checkpointing=checkpointing, reinforce_weight=0.01)
    model, batch = model.to(device), copied(batch, device)
    model.teacher_forcing, plain = ratio, PlainVAE(model)
    samples = model.sample(model.remembered(model.encode(batch)))
    model.sample = lambda _: samples
    torch.manual_seed(1)
    ours = model.passes(batch)[0]["loss"]
    torch.manual_seed(1)
    theirs = plain.loss(batch, ratio, 0.01, listed(samples))
    torch.testing.assert_close(ours, theirs)
    (ours + theirs).backward()
    for a, b in ((model.encoder, plain.encoder), (model.decoder.embedding, plain.embedding)):
        gradients = ([x.grad for x in part.parameters()] for part in (a, b))
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_cached_decoding_equals_the_plain_reference_and_the_parallel_pass(device):
    model, batch = prepared(ordered=True, dropout=0.5)
    model, batch = model.to(device).eval(), copied(batch, device)
    model.decoder.head.bias.data[END] = 1
    memory = model.remembered(model.encode(batch))
    written = model.spell(memory)
    assert listed(written) == PlainVAE(model).eval().reconstruct(batch)
    assert_identical(written, model.spell(memory, use_cache=False))
    forced = model.passes(batch._replace(labels=written))[1].argmax(-1)
    assert_identical(forced[written >= 0], written[written >= 0])


@given(st.data())
def test_rewards_equal_a_plain_loop(data):
    tokens = st.sampled_from([TOKENS[text] for text in ["<pad>", "La", *"0179()/"]])
    targets, samples = [parse(text).tokens() for text in TEXTS], []
    for target in targets:
        edits = data.draw(st.dictionaries(st.integers(0, len(target) - 2), tokens, max_size=5))
        sample = [edits.get(place, token) for place, token in enumerate(target[:-1])]
        sample = sample[: data.draw(st.none() | st.integers(0, 9))]
        samples.append([*sample, *data.draw(st.lists(tokens, max_size=2)), END])
    found = reinforce.rewards(stacked(samples), stacked(targets)).tolist()
    assert found == pytest.approx(list(map(reward, samples, targets)), abs=1e-4)


def test_an_empty_formula_earns_nothing():
    assert reinforce.rewards(stacked([[END]]), stacked([parse("MgB2").tokens()])) < 0


def test_reinforce_favours_the_better_sample_and_survives_certainty():
    target = parse("Nb").tokens()
    samples = stacked([target, [TOKENS["Mg"], *target[1:]]])
    logits = torch.zeros(2, 3, 148, dtype=torch.bfloat16)
    logits[..., 100:] = -1e4
    terms = reinforce.policy_terms(logits.requires_grad_(), samples, stacked([target]))
    terms["reinforce"].backward()
    assert logits.grad[0, 0, target[0]] < 0 < logits.grad[1, 0, TOKENS["Mg"]]
    assert terms["reward"] == 75 and terms["entropy"] == pytest.approx(torch.tensor(100).log())


@pytest.mark.parametrize("checkpointing", [False, True])
def test_reinforce_alone_reaches_the_weights_and_leaves_dropout_on(checkpointing):
    model, batch = prepared(dropout=0.1, checkpointing=checkpointing)
    model.teacher_forcing = 0.5
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):  # as Lightning has it
        terms, _ = model.passes(batch)
    terms["reinforce"].backward()
    for part in (model.encoder.fusion, model.memory, model.decoder):
        assert all(x.grad.abs().sum() > 0 for x in part.parameters())
    assert all(part.training for part in model.modules())


def test_every_weight_gets_a_gradient_and_recomputation_changes_none():
    def gradients(checkpointing):
        model, batch = prepared(dropout=0.3, ordered=True, checkpointing=checkpointing)
        return torch.autograd.grad(model.passes(batch)[0]["loss"], [*model.parameters()])

    torch.testing.assert_close(gradients(True), gradients(False))


@pytest.mark.parametrize("settings", [{"reinforce_weight": 0}, {"reinforce_from": 0.4}])
def test_until_reinforce_is_due_a_step_samples_nothing_and_reads_nothing(settings):
    model, batch = prepared(dropout=0.1, ordered=True, **settings)
    model.teacher_forcing = 0.5
    terms, _ = model.to("meta").passes(copied(batch, torch.device("meta")))
    terms["loss"].backward()
    assert "reward" not in terms


def test_only_the_ordered_encoder_tells_spellings_apart():
    for ordered in (False, True):
        model, batch = prepared(ordered=ordered)
        z = model.eval().encode(batch._replace(numbers=batch.numbers[[0] * 5]))
        assert torch.allclose(z[0], z[4], atol=1e-5) != ordered
