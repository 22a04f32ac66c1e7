import collections
import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_optim.errors import InputError
from lit_optim.generation import Draft, generate
from lit_optim.generation.sampling import Sampling
from tests.generation.models import LIMIT, VOCABULARY, build

TOKEN = st.integers(3, VOCABULARY - 1)


@functools.cache
def pair(kind):
    """A model, and a copy that is often right about it."""
    model, guesser = build(kind), build(kind)
    for weight in guesser.parameters():
        weight.data *= 1 + 0.15 * torch.randn_like(weight)
    return model, guesser


@pytest.mark.parametrize("kind", ["decoder", "llama", "sliding window", "gpt2", "alibi"])
@settings(max_examples=8)
@given(
    st.lists(st.lists(TOKEN, min_size=1, max_size=7), min_size=1, max_size=3),
    st.lists(TOKEN, max_size=3),
    st.integers(1, 5),
    st.integers(1, 14),
)
def test_greedy_output_is_identical(kind, prompts, stops, guesses, steps):
    model, guesser = pair(kind)
    run = functools.partial(
        generate, model, prompts, max_new_tokens=steps, stop_tokens=stops, return_log_probs=True
    )
    torch.testing.assert_close(run(draft=Draft(guesser, guesses)), run(), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_perfect_draft_is_always_accepted_up_to_the_context_limit(device, temperature):
    model, passes = build("llama").to(device), []
    model.register_forward_hook(lambda *_: passes.append(1))
    draft = Draft(build("llama").to(device))
    tokens = generate(
        model, [[3, 4, 5]], stop_tokens=[], draft=draft, temperature=temperature, seed=0
    )
    assert tokens.shape == (1, LIMIT - 2)
    assert (draft.acceptance, len(passes)) == (1, 14)


@pytest.mark.parametrize(
    ("rows", "calls"), [(6000, 1), pytest.param(1, 3000, marks=pytest.mark.slow)]
)
def test_sampling_keeps_the_targets_distribution(rows, calls):
    model, guesser = pair("decoder")
    options = {"temperature": 0.8, "top_k": 3, "top_p": 0.9}
    every = torch.tensor(list(itertools.product(range(VOCABULARY), repeat=3)))

    @torch.no_grad()
    def odds(network):
        logits = network(torch.cat([torch.full((len(every), 1), 5), every[:, :2]], 1))
        shares = Sampling(**options).probabilities(logits.flatten(0, 1))
        return shares.gather(1, every.view(-1, 1)).view(-1, 3).prod(1)

    draft = Draft(guesser, 2)
    run = functools.partial(generate, model, [[5]], max_new_tokens=4, num_samples=rows, draft=draft)
    drawn = torch.cat([run(seed=seed, **options) for seed in range(calls)])[:, :3]
    counts = collections.Counter(map(tuple, drawn.tolist()))
    seen = torch.tensor([counts[tuple(row)] for row in every.tolist()])

    def surprise(network):
        """Pearson's statistic for each degree of freedom."""
        expected = odds(network) * len(drawn)
        return float(((seen - expected).square() / expected)[expected > 0].mean())

    assert 0.2 < draft.acceptance < 0.95
    assert not seen[odds(model) == 0].any()
    assert surprise(model) < 2 < 10 < surprise(guesser)


def test_drafts_that_cannot_work():
    model = build("llama")
    for target, options, message in (
        (model, {"draft": build("llama", vocab_size=30)}, "vocabulary"),
        (model, {"draft": build("function")}, "use the cache"),
        (model, {"draft": build("t5")}, "causal"),
        (build("t5"), {"draft": model}, "causal"),
        (model, {"draft": model, "compile": True}, "compile"),
    ):
        with pytest.raises(InputError, match=message):
            generate(target, [[3]], **options)
