"""`lit_optim.generate` against `transformers`' `generate`, on SmolLM2-135M. Both are greedy."""

import argparse
import functools
import itertools
import statistics

import torch
import transformers as hf

from benchmarks.common import DEVICE, header, quiet, race, row, speedup_row, spread
from lit_optim import generate
from lit_optim.hardware import memory
from lit_optim.hardware.device import clock

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
PROMPT = NEW = 100
QUESTIONS = [
    *(f"What is the capital of {land}?" for land in ("France", "Japan", "Peru", "Kenya")),
    *(f"What is {n} plus {n + 3}?" for n in (2, 5, 11, 30)),
    *(f"Define '{word}' in one sentence." for word in ("gravity", "enzyme", "tariff", "poem")),
    *(f"Explain how {thing} works." for thing in ("a fridge", "a vaccine", "rain", "a bank")),
]


def load(dtype, random_weights):
    if random_weights:
        model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**SHAPE), dtype=dtype)
    else:
        model = hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
    return model.to(DEVICE).eval()


def random_prompts(rows, length):
    return torch.randint(3, 40_000, (rows, length), generator=torch.Generator()).to(DEVICE)


def theirs(model, tokens, mask=None, **options):
    mask = torch.ones_like(tokens) if mask is None else mask
    written = model.generate(tokens, attention_mask=mask, do_sample=False, **options)
    return written[:, tokens.shape[1] :]


def fixed_length(model, rows, compile, repeats):
    tokens = random_prompts(rows, PROMPT)
    ours = functools.partial(generate, model, tokens, max_new_tokens=NEW, stop_tokens=[])
    plain = functools.partial(theirs, model, tokens, max_new_tokens=NEW, eos_token_id=None)
    sides = {"transformers": plain, "ours": ours}
    if compile:
        config = hf.CompileConfig(mode="reduce-overhead" if DEVICE.type == "cuda" else "default")
        config._compile_all_devices = True
        static = functools.partial(plain, cache_implementation="static", compile_config=config)
        sides |= {"transformers, compiled": static, "ours, compiled": lambda: ours(compile=True)}
    first, _ = race(sides, 1)
    seconds, results = race(sides, repeats)
    usual = {name: statistics.median(times) for name, times in seconds.items()}
    for name, times in seconds.items():
        assert results[name].shape == (rows, NEW)
        row(f"batch {rows}: {name}, tokens/s", spread([rows * NEW / t for t in times], 0))
        if "compiled" in name:
            row(f"batch {rows}: {name}, compile time, s", f"{first[name][0] - usual[name]:.0f}")
    for name in (name for name in sides if "ours" in name):
        speedup_row(
            f"batch {rows}: {name} / transformers", seconds["transformers"], seconds[name], 2
        )
        if compile:
            rival = seconds["transformers, compiled"]
            speedup_row(f"batch {rows}: {name} / transformers, compiled", rival, seconds[name], 1)
    if compile and (saved := usual["ours"] - usual["ours, compiled"]) > 0:
        calls = (first["ours, compiled"][0] - usual["ours, compiled"]) / saved
        row(f"batch {rows}: calls that repay our compilation", f"{calls:.0f}")
    if rows == 1:
        weights = sum(weight.nbytes for weight in model.parameters())
        limit = min(race({"read": torch.ones(2**27, device=DEVICE).sum}, 5)[0]["read"]) / 2**29
        share = NEW * weights * limit / min(usual.values())
        row("best, share of the memory bandwidth", f"{share:.0%} of {1e-9 / limit:.0f} GB/s")


def ragged(model, repeats):
    tokenizer = hf.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(DEVICE)
    inputs = model, batch["input_ids"], batch["attention_mask"]
    sides = {
        "transformers": lambda: theirs(*inputs, max_new_tokens=NEW),
        "ours": lambda: generate(*inputs, max_new_tokens=NEW, return_log_probs=True),
    }
    seconds, results = race(sides, repeats)
    row("ragged: answer lengths", spread(results["ours"].lengths.tolist(), 0))
    speedup_row("ragged: ours / transformers", seconds["transformers"], seconds["ours"], 3)


def few_shot(model, repeats):
    """16 prompts share their first 400 tokens, and have 20 of their own."""
    tokens = random_prompts(16, 420)
    tokens[:, :400] = tokens[0, :400].clone()
    sides = {
        "transformers": lambda: theirs(model, tokens, max_new_tokens=20, eos_token_id=None),
        "ours": lambda: generate(model, tokens, max_new_tokens=20, stop_tokens=[]),
    }
    seconds, _ = race(sides, repeats)
    speedup_row("few-shot: ours / transformers", seconds["transformers"], seconds["ours"], 2)


def growth(model):
    """The median of 40 steps, after a prompt and after one ten times as long."""
    config, dtype = model.config, model.dtype
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim

    def measure(length):
        marks = []

        def mark(_):
            marks.append((clock(DEVICE), memory.used(DEVICE)))

        generate(model, random_prompts(1, length), max_new_tokens=41, stop_tokens=[], stream=mark)
        step = statistics.median(b - a for (a, _), (b, _) in itertools.pairwise(marks))
        return 1e3 * step, marks[-1][1] / 2**20, length * per_token * dtype.itemsize / 2**20

    for length in (2 * PROMPT, 20 * PROMPT):
        memory.release(DEVICE)
        milliseconds, used, cache = measure(length)
        row(f"{length} tokens", f"{milliseconds:.1f} ms a token, {used:.0f} MiB, cache {cache:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--cases", nargs="+", default=["1", "16", "ragged", "few-shot", "growth"])
    parser.add_argument("--compile", action="store_true", help="add both compiled modes")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    quiet()
    model = load(getattr(torch, arguments.dtype), arguments.random_weights)
    header(f"Decoding in {arguments.dtype}")
    for case in arguments.cases:
        if case == "ragged":
            ragged(model, arguments.repeats)
        elif case == "few-shot":
            few_shot(model, arguments.repeats)
        elif case == "growth":
            growth(model)
        else:
            fixed_length(model, int(case), arguments.compile, arguments.repeats)
