import copy

import pytest
import torch

from benchmarks.reference.latent_prompt import PlainLatentPrompt
from lit_optim.models.latent_prompt import LatentPrompt, network
from lit_optim.models.latent_prompt.evaluation import transmitted
from lit_optim.models.latent_prompt.examples import Example
from lit_optim.models.latent_prompt.losses import losses
from lit_optim.training.batches import copied
from tests.models.latent_prompt.tiny import attached, files, tiny


def assert_equal_to_reference(model, split, rows, device="cpu"):
    reference = PlainLatentPrompt(model, split.examples)
    expected = reference.loss([split.examples[row] for row in rows])
    actual = model.losses(copied(split.batch(torch.tensor(rows)), torch.device(device)))["loss"]
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
    ours = torch.autograd.grad(actual, list(model.parameters()))
    theirs = torch.autograd.grad(expected, list(reference.parameters()))
    largest = max(float(gradient.abs().max()) for gradient in theirs)
    assert all(gradient.any() for gradient in ours)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4 * largest)


@pytest.mark.parametrize("rows", [[0, 1, 2, 7, 11], [3], [0, 4]])
@pytest.mark.parametrize("options", [{}, {"bos": True, "checkpointing": True}])
def test_one_pass_equals_the_reference(folder, device, rows, options):
    model = tiny(folder, **options)
    assert_equal_to_reference(model, attached(model, files()), rows, device)


@pytest.mark.slow
def test_the_default_pair_equals_the_reference():
    model = LatentPrompt(depth=1)
    assert_equal_to_reference(model, attached(model, files()), [0, 2, 7])


def test_each_model_runs_once_and_projects_only_answers(folder):
    model, seen = tiny(folder), []
    batch = attached(model, files()).batch(torch.arange(4))
    for frozen in model.language_models:
        frozen.head.register_forward_hook(lambda _, __, out: seen.append(out.shape[1]))
    model.losses(batch)
    assert seen == [x.tokens + x.first_tokens for x in batch.targets]


def test_a_models_own_cap_applies_to_the_cached_teacher(folder):
    model = tiny(folder, ["capped"])
    split, (frozen,), (template,) = attached(model, files()), model.language_models, model.templates
    tokens, states = split.tokens[0][2], split.teachers[0][2]
    text = torch.tensor([template.framed(template.full_text(tokens)) + tokens.answer[:3]])
    logits = frozen.logits(frozen.embed(text), torch.tensor([0]), states)
    torch.testing.assert_close(logits[1:], frozen.model(text).logits[0, -4:])


def test_a_part_of_a_batch_has_the_loss_of_those_rows(folder):
    model = tiny(folder)
    split = attached(model, files())
    whole, part = (split.batch(torch.arange(count)) for count in (4, 2))
    targets = whole.targets[1]
    cut = targets._replace(answers=targets.answers[:2], teacher=targets.teacher[:2])
    prompt, frozen = model.prompt(1, model(part)), model.language_models[1]
    torch.testing.assert_close(*(losses(frozen, prompt, x, 1.0) for x in (cut, part.targets[1])))


@pytest.mark.parametrize("encoder", [None, "encoder"])
def test_a_latent_depends_on_neither_companions_nor_the_answer(folder, encoder):
    model = tiny(folder, text_encoder=encoder and str(folder / encoder))
    split = attached(model, files())
    together = split.batch(torch.arange(6))
    alone = [model(split.batch(torch.tensor([row]))._replace(targets=None)) for row in range(6)]
    assert not together.mask.all()
    torch.testing.assert_close(model(together), torch.cat(alone))


def test_prefixes_have_the_rms_of_the_embedding_table(folder):
    model = tiny(folder)
    prefix = model.adapters[0](model(attached(model, files()).batch(torch.arange(3))))
    expected = model.language_models[0].embed.weight.square().mean().sqrt()
    torch.testing.assert_close(prefix.square().mean((1, 2)).sqrt(), expected.expand(3))


def test_a_step_reads_nothing_back_from_the_device(folder):
    model = tiny(folder, ["chat"])
    batch = copied(attached(model, files()).batch(torch.arange(4)), torch.device("meta"))
    model.to("meta").language_models[0].model.to("meta")
    model._anchors = [anchor.to("meta") for anchor in model._anchors]
    model.losses(batch)["loss"].backward()
    assert all(weight.grad.is_meta for weight in model.parameters())


def test_targets_and_prompts(folder):
    model = tiny(folder, max_bytes=40)
    split = attached(model, files())
    assert all(b"What is the pet?" in bytes(text.tolist()) for text in split.texts)
    example = Example("</s> " + "long " * 500, "Which?", ("red",), 0)
    for template in model.templates:
        (tokens,) = template.tokenize([example])
        assert template.tokenizer.decode(tokens.answer) == " red</s>"
        assert template.tokenizer.decode(template.anchor) == "Answer:"
        assert template.stop not in tokens.context
        assert template.spell(template.full_text(tokens)).endswith("Question: Which?\n")
    assert len(template.framed(template.full_text(tokens))) + 33 == 256
    assert split.batch(torch.tensor([0, 2])).targets[0].answers.eq(template.stop).sum() == 2


@pytest.mark.parametrize(("bits", "size"), [(16, 4096), (8, 2176), (6, 1664), (4, 1152)])
def test_quantized_payloads(bits, size):
    latent = torch.randn(2, 8, 256)
    received, payload = transmitted(latent, bits)
    assert payload == size
    assert 0 < (received - latent).abs().max() < 5 / 2 ** min(bits, 10)
    assert len(received[0, 0, :32].unique()) <= 2**bits


def test_the_anchor_may_be_the_assistants_header(folder):
    model = tiny(folder, ["chat"], anchor="<s>assistant\n")
    split, (template,) = attached(model, files()), model.templates
    assert template.anchor[0] == template.tokenizer.bos_token_id
    assert (
        template.tokenizer.decode(template.tail + split.tokens[0][0].answer)
        == "</s>\n<s>assistant\ncat</s>"
    )
    assert copy.deepcopy(model.language_models)[0] is model.language_models[0]


def test_the_encoder_in_trimmed_pieces_equals_it_whole(monkeypatch):
    encoder, text = network.ByteEncoder(16, 2, 3, 2, False), torch.randint(256, (4, 90))
    mask = torch.arange(90) < torch.tensor([[90], [5], [32], [33]])

    def outcome():
        latent = encoder(text, mask)
        return latent, torch.autograd.grad(latent.square().sum(), [*encoder.parameters()])

    whole = outcome()
    monkeypatch.setattr(network, "CPU_PIECE_BYTES", 1)
    torch.testing.assert_close(outcome(), whole, atol=1e-4, rtol=1e-4)
