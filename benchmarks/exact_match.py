"""TrueARExactMatch against `transformers`' `generate` and a comparison, on 2,000 rows.

A small Llama learns to sort 4 to 24 digits, and is stopped when it gets about half of them right.
"""

import functools
import statistics
from unittest import mock

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
import transformers as hf
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks.common import BARE, DEVICE, header, quiet, race, row, speedup_row, spread
from benchmarks.decoding import theirs
from lit_optim.callbacks import TrueARExactMatch
from lit_optim.generation.huggingface import Causal

PAD, EQUALS, STOP = 10, 11, 12
ROWS, REPEATS = 2000, 5


def examples(count):
    digits = [torch.randint(10, (int(n),)).tolist() for n in torch.randint(4, 25, (count,))]
    return [([*row, EQUALS], [*sorted(row), STOP]) for row in digits]


def stack(rows, fill, side="right"):
    return pad_sequence([torch.tensor(row) for row in rows], True, fill, side)


def collate(pairs):
    tokens = stack([prompt + answer for prompt, answer in pairs], PAD)
    labels = stack([[-100] * len(prompt) + answer for prompt, answer in pairs], -100)
    return {"input_ids": tokens, "attention_mask": (tokens != PAD).long(), "labels": labels}


class Sorter(pl.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 3}
        tokens = {"vocab_size": 13, "pad_token_id": PAD, "eos_token_id": STOP}
        self.model = hf.LlamaForCausalLM(hf.LlamaConfig(num_attention_heads=4, **sizes, **tokens))
        self.recent = []

    def training_step(self, batch):
        output, labels = self.model(**batch), batch["labels"][:, 1:]
        right = (output.logits[:, :-1].argmax(-1) == labels) | (labels == -100)
        self.recent = [*self.recent[-4:], right.all(1).float().mean().item()]
        self.trainer.should_stop = statistics.mean(self.recent) >= 0.5
        return output.loss

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def generate_and_compare(model, pairs, batch_size):
    hits = 0
    for start in range(0, len(pairs), batch_size):
        prompts, answers = zip(*pairs[start : start + batch_size], strict=True)
        tokens = stack(prompts, PAD, "left").to(DEVICE)
        written = theirs(model, tokens, tokens != PAD, max_new_tokens=max(map(len, answers)))
        hits += sum(a == w[: len(a)] for a, w in zip(answers, written.tolist(), strict=True))
    return hits / len(pairs)


def main():
    torch.manual_seed(0)
    module, pairs = Sorter(), examples(ROWS)
    trainer = pl.Trainer(**BARE, devices=1, max_epochs=1, callbacks=[TrueARExactMatch()])
    trainer.fit(module, DataLoader(examples(100_000), 32, collate_fn=collate))
    batches = list(DataLoader(pairs, 64, collate_fn=collate))

    def callback():
        scores = trainer.validate(module, DataLoader(batches, None), verbose=False)[0]
        module.to(DEVICE).eval()
        return scores["val/ar_exact_match"]

    def decoding_alone():
        with mock.patch.object(Causal, "forced_logits", lambda _, __, x: F.one_hot(x, STOP + 1)):
            return callback()

    sides = {"TrueARExactMatch": callback, "without its teacher forcing": decoding_alone}
    for size in (64, 256, ROWS):
        sides[f"batch {size}"] = functools.partial(generate_and_compare, module.model, pairs, size)
    race(sides, 1)
    seconds, scores = race(sides, REPEATS)
    header("Exact match")
    for name, times in seconds.items():
        row(f"{name}: score, seconds", f"{scores[name]:.4f}, {spread(times, 2)}")
    best = min((times for name, times in seconds.items() if "batch" in name), key=statistics.median)
    for name in (name for name in sides if "batch" not in name):
        speedup_row(f"{name}, times the best batch", best, seconds[name], 5)


if __name__ == "__main__":
    quiet()
    main()
