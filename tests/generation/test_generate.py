import functools
import random
from unittest import mock

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lit_optim import generate
from lit_optim.errors import InputError
from lit_optim.generation import stepping
from lit_optim.generation.prompts import padded
from tests.generation.models import CONFIGS, KINDS, LIMIT, VOCABULARY, build
from tests.helpers import assert_identical

TOKEN = st.integers(3, VOCABULARY - 1)
PROMPTS = st.lists(st.lists(TOKEN, min_size=1, max_size=7), min_size=1, max_size=5)
RAGGED = [[3, 4, 5, 6, 7], [8], [9, 10, 11], [12, 13], [20, 4, 4, 4]]
shared = functools.cache(build)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3, check_device=False)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=6)
@given(PROMPTS, st.lists(TOKEN, max_size=4), st.sampled_from([0.0, 1.5]))
def test_cached_equals_uncached_and_each_row_its_solo_result(kind, prompts, stops, temperature):
    options = {"max_new_tokens": 8, "stop_tokens": stops, "temperature": temperature, "seed": 0}
    run = functools.partial(generate, shared(kind), return_log_probs=True, **options)
    result = run(prompts)
    close(result, run(prompts, use_cache=False))
    for row, prompt in enumerate(prompts[:1] if temperature else prompts):
        solo, length = run([prompt]), result.lengths[row]
        close([x[row, :length] for x in result[:2]], [x[0] for x in solo[:2]])
        assert not result.log_probs[row, length:].any()
        assert not set(solo.tokens[0, :-1].tolist()) & set(stops)


@pytest.mark.parametrize("kind", ["decoder", "llama", "t5"])
def test_a_prefill_in_pieces_gives_the_same(kind, monkeypatch):
    run = functools.partial(generate, shared(kind), RAGGED, max_new_tokens=6, return_log_probs=True)
    whole = run()
    monkeypatch.setattr(stepping, "PREFILL_TOKENS", 2)
    close(run(), whole)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=5)
@given(st.lists(TOKEN, max_size=9), PROMPTS, st.sampled_from([4, 1024]))
def test_reading_a_common_start_once_gives_the_same(kind, start, ends, piece):
    prompts = [start + end for end in ends]
    run = functools.partial(
        generate, shared(kind), prompts, max_new_tokens=4, return_log_probs=True
    )
    with mock.patch.multiple(stepping, CPU_PASS_TOKENS=1, PREFILL_TOKENS=piece):
        close(run(), run(use_cache=False))


@pytest.mark.parametrize("embedded", [False, True])
def test_a_common_start_is_read_once(embedded, device, monkeypatch):
    monkeypatch.setattr(stepping, "GPU_PASS_TOKENS", stepping.CPU_PASS_TOKENS)
    model, shapes = build("llama").to(device), []
    tokens, mask = (x.to(device) for x in padded([[5, 6] * 20 + row for row in RAGGED]))
    expected = generate(model, tokens, mask, max_new_tokens=2, stop_tokens=[], use_cache=False)
    model.model.norm.register_forward_hook(lambda _, x, __: shapes.append(x[0].shape[:2]))
    given = (
        {"inputs_embeds": model.model.embed_tokens(tokens)} if embedded else {"input_ids": tokens}
    )
    result = generate(model, **given, attention_mask=mask, max_new_tokens=2, stop_tokens=[])
    assert shapes == [(1, 40), (5, 5), (5, 1)]
    assert_identical(result, expected)
    assert hf.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"].__name__ == "sdpa_attention_forward"


FACTORS = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 10.0}
LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 42, **FACTORS}


@pytest.mark.parametrize("changes", [{"rope_parameters": LONG_ROPE}, {"is_causal": False}])
def test_a_prompt_whose_end_changes_its_start_is_read_whole(changes):
    model, prompts = build("llama", **changes), [[5, 6] * 20 + [n] * 5 for n in range(8)]
    run = functools.partial(generate, model, prompts, max_new_tokens=1, return_log_probs=True)
    close(run(), run(use_cache=False))


def from_transformers(model, tokens, mask, **options):
    written = model.generate(tokens, attention_mask=mask, do_sample=False, **options)
    return written[:, 1 if model.config.is_encoder_decoder else tokens.shape[1] :]


@pytest.mark.parametrize("kind", CONFIGS)
def test_greedy_equals_transformers_whichever_side_the_padding_is_on(kind, device):
    model = build(kind).to(device)
    right = [x.to(device) for x in padded(RAGGED)]
    left = [x.flip(1).to(device) for x in padded([row[::-1] for row in RAGGED])]
    theirs = right if model.config.is_encoder_decoder else left
    expected = from_transformers(model, *theirs, max_new_tokens=20, eos_token_id=[2, 7])
    for tokens, mask in (left, right):
        junk = tokens.masked_fill(~mask, -100)
        assert_identical(
            generate(model, junk, mask, max_new_tokens=20, stop_tokens=[2, 7]), expected
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"],
)
def test_greedy_equals_transformers_on_pretrained_models(name):
    seq2seq = "t5" in name
    loader = hf.AutoModelForSeq2SeqLM if seq2seq else hf.AutoModelForCausalLM
    model = loader.from_pretrained(name, dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="right" if seq2seq else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["Translate to German: the cat sleeps.", "Why is the sky blue? Because", "One, two,"]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    inputs = batch.input_ids, batch.attention_mask
    expected = from_transformers(model, *inputs, max_new_tokens=24)
    assert_identical(generate(model, *inputs, max_new_tokens=24), expected)


def test_a_model_without_attention_runs_uncached():
    config = hf.MambaConfig(vocab_size=VOCABULARY, hidden_size=8, num_hidden_layers=1)
    model, tokens = hf.MambaForCausalLM(config).eval(), torch.tensor([[3, 4, 5]])
    expected = from_transformers(model, tokens, None, max_new_tokens=4)
    assert_identical(generate(model, tokens, max_new_tokens=4), expected)


@pytest.mark.parametrize("kind", ["decoder", "llama", "t5"])
def test_embeddings_serve_as_prompts(kind):
    model, (tokens, mask) = shared(kind), padded(RAGGED)
    embed = model.embed if kind == "decoder" else model.get_input_embeddings()
    result = generate(model, inputs_embeds=embed(tokens), attention_mask=mask, max_new_tokens=6)
    assert_identical(result, generate(model, RAGGED, max_new_tokens=6))


def test_context_follows_its_rows_and_is_projected_once(device):
    model, memory = build("decoder").to(device), 5 * torch.randn(5, 3, 32)
    kept, calls = memory.clone(), []
    model.cross.kv.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    options = {"num_samples": 20, "seed": 0, "stop_tokens": [3, 4], "max_new_tokens": 40}
    result = generate(model, RAGGED, context={"memory": memory}, **options)
    assert calls == [5]
    assert_identical(result, generate(model.forward, RAGGED, context={"memory": memory}, **options))
    assert_identical(memory, kept)


def test_the_prefill_is_shared_and_projected_at_one_position_and_finished_rows_leave():
    model, shapes = build("llama"), []
    model.lm_head.register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape[:2]))
    result = generate(
        model, RAGGED[:2], num_samples=16, stop_tokens=[3, 4, 5], seed=0, return_log_probs=True
    )
    left = [int((result.lengths > step).sum()) for step in range(1, result.tokens.shape[1])]
    assert shapes == [(rows, 1) for rows in (2, *left)]
    assert len(set(result.tokens[:16, 0].tolist())) > 1


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 0, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 0, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 0, 3]),
        ({"top_k": 99, "top_p": 1.0}, [1, 4, 0, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 0, 2, 3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 0, 3]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_independently_in_the_right_proportions(options, weights, device):
    logits = torch.tensor([0.1, 0.4, 0, 0.2, 0.3], device=device).log()
    result = generate(
        lambda tokens: logits.expand(*tokens.shape, -1),
        torch.zeros(1, 1, dtype=torch.long, device=device),
        **{"num_samples": 20_000, "max_new_tokens": 2, "seed": 0, "return_log_probs": True},
        **options,
    )
    shares = torch.tensor(weights) / sum(weights)
    pairs = (5 * result.tokens[:, 0] + result.tokens[:, 1]).cpu().bincount(minlength=25) / 20_000
    torch.testing.assert_close(pairs, shares.outer(shares).flatten(), atol=0.012, rtol=0)
    assert not pairs.view(5, 5)[shares == 0].any()
    close(result.log_probs, logits[result.tokens])


def test_a_seed_repeats_and_no_seed_does_not():
    run = functools.partial(generate, shared("decoder"), RAGGED, temperature=2, max_new_tokens=9)
    assert torch.equal(run(seed=1), run(seed=1))
    assert not torch.equal(run(seed=1), run(seed=2)) and not torch.equal(run(), run())


def test_streams_each_step_and_restores_modes_and_random_state_even_after_an_error():
    model, steps = build("decoder").train(), []
    model.cross.eval()
    model.head.register_forward_hook(lambda _, __, out: out + 0 * torch.rand(1) * random.random())

    def state():
        modes = [(type(part), part.training) for part in model.modules()]
        return modes, torch.get_rng_state().tolist(), random.getstate(), torch.is_grad_enabled()

    before = state()
    result = generate(model, RAGGED, stop_tokens=[3, 4, 5], stream=steps.append)
    assert_identical(torch.stack(steps, 1), result)
    assert_identical(result, generate(shared("decoder"), RAGGED, stop_tokens=[3, 4, 5]))
    with pytest.raises(ZeroDivisionError):
        generate(model, RAGGED, stream=lambda _: 1 / 0)
    assert state() == before


def test_a_tokenizers_unpadded_lists_are_taken():
    run = functools.partial(generate, shared("llama"), RAGGED, max_new_tokens=3)
    assert_identical(run([[1] * len(row) for row in RAGGED]), run())


def test_by_default_it_fills_the_context():
    assert generate(shared("decoder"), [[3] * (LIMIT - 2)]).shape == (1, 3)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[3] * 65], {}, "65 tokens.*limit is 64"),
        ([[3] * 60], {"max_new_tokens": 6}, "from 6 to 5"),
        ([[3], []], {}, r"Prompts \[1\] are empty"),
        ([3, 4], {}, "list of token lists"),
        (["text"], {}, "Tokenize"),
        (torch.tensor([3, 4]), {}, r"\(rows, length\)"),
        (torch.tensor([[3, 4]]), {"attention_mask": torch.ones(1, 3)}, "mask is"),
        ([[3]], {"top_p": 90}, "top_p"),
        ([[3]], {"temperature": -1}, "temperature"),
        ([[3]], {"max_new_tokens": 0}, "max_new_tokens"),
        ([[3]], {"context": {"memory": torch.ones(2)}}, "row for each"),
        (None, {}, "either"),
    ],
)
def test_bad_input_is_named(prompts, options, message):
    with pytest.raises(InputError, match=message):
        generate(shared("llama"), prompts, **options)


@pytest.mark.parametrize("kind", ["decoder", "gpt2"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("rows", [1, 2, 3])
def test_packed_weights_give_the_same_and_do_not_go_stale(kind, autocast, rows):
    model = build(kind, **{"width" if kind == "decoder" else "n_embd": 256})
    for _ in range(2):
        with torch.autocast("cpu", enabled=autocast), torch.no_grad():
            result = generate(
                model, [[3]] * rows, max_new_tokens=8, stop_tokens=[], return_log_probs=True
            )
            output = model(nn.functional.pad(result.tokens[:, :-1], (1, 0), value=3))
        expected = getattr(output, "logits", output).float().log_softmax(-1).amax(-1)
        assert (result.log_probs - expected).abs().max() < (0.3 if autocast else 1e-3)
        for weight in model.parameters():
            nn.init.normal_(weight, std=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["decoder", "llama", "t5"])
def test_the_compiled_step_gives_the_same_and_serves_other_shapes(kind):
    model = build(kind, **{"decoder": {"width": 256}}.get(kind, {}))
    run = functools.partial(generate, model, stop_tokens=[3, 4], return_log_probs=True)
    close(run(RAGGED, max_new_tokens=30, compile=True), run(RAGGED, max_new_tokens=30))
    with torch.compiler.set_stance("fail_on_recompile"):
        close(run(RAGGED[1:], max_new_tokens=20, compile=True), run(RAGGED[1:], max_new_tokens=20))
    close(run(RAGGED[:1], max_new_tokens=9, compile=True), run(RAGGED[:1], max_new_tokens=9))


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("kind", ["decoder", "llama", "t5"])
def test_a_gpu_replays_its_steps_and_seldom_waits(kind, compile):
    changes = {"max_position_embeddings": 512} if kind == "llama" else {}
    model, steps = build(kind, **changes), 50 if kind == "decoder" else 300
    run = functools.partial(
        generate, model, RAGGED, max_new_tokens=steps, stop_tokens=99, return_log_probs=True
    )
    expected = run()
    model.cuda()
    close(run(compile=compile), expected)
    with torch.profiler.profile() as profile:
        run(compile=compile)
    calls = {event.key: event.count for event in profile.key_averages()}
    assert (calls.get("cudaGraphLaunch", 0) >= steps - 3) == compile
    assert calls["cudaStreamSynchronize"] < steps / 8 + 25
