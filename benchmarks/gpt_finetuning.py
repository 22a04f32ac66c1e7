"""Packed fine-tuning on GSM8K, against the same network and optimizer on padded batches."""

import functools

import torch

from benchmarks.common import DATA, DEVICE, header, row, speedup_row, spread
from benchmarks.gpt_training import fit
from benchmarks.reference.gpt import padded_batch, plain_loss
from benchmarks.turns import Turn, take_turns
from lit_optim.models.gpt import GPT, corpus, store
from lit_optim.training.optimizers import Muon

FILE = (DATA / "text" / "gsm8k-train.jsonl").resolve()
SETTINGS = {"depth": 4, "vocab_size": 8192, "context": 2048}
PADDED_ROWS, PACKED_ROWS = 4, 12  # 12 packed rows hold about 32 conversations


def padded(length, accumulation):
    chats = list(corpus.conversations([FILE], None, None))
    texts = (turn for turns in chats for turn in turns)
    tokenizer = store.trained_tokenizer(texts, SETTINGS["vocab_size"], store.fingerprint([FILE]))
    encoded = [tokenizer.conversation(tokenizer.plain(turns)) for turns in chats]
    network = GPT(**SETTINGS).network.to(DEVICE)
    tables = [network.embedding.weight, network.head.weight]
    optimizers = torch.optim.AdamW(tables, fused=True), Muon(list(network.blocks.parameters()))
    while True:
        rows = torch.randint(len(encoded), (accumulation, PADDED_ROWS)).tolist()
        batches = [padded_batch([encoded[n] for n in each], length) for each in rows]
        count = sum(int((targets >= 0).sum()) for _, targets in batches)
        for inputs, targets in batches:
            with torch.autocast(DEVICE.type, torch.bfloat16):
                hidden = network.hidden(inputs.to(DEVICE)).flatten(0, 1)
                total = plain_loss(hidden, network.head.weight, targets.flatten().to(DEVICE))
            (total / count).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        Turn.current(count)


if __name__ == "__main__":
    data = ["--data=lit_optim.models.gpt.ChatData", f"--data.train_path={FILE}"]
    loops = {
        "packed": functools.partial(fit, SETTINGS, *data, f"--data.batch_size={PACKED_ROWS}"),
        "padded to the longest": functools.partial(padded, None, 8),
        "padded to 2,048": functools.partial(padded, 2048, 1),  # its optimizer's share is slight
    }
    _, rates = take_turns(loops, rounds=5, seconds=2)
    header("GPT fine-tuning")
    for name in loops:
        row(f"{name}, supervised tokens/s", spread(rates[name], 0))
    for name, target in zip([*loops][1:], (1.5, 8), strict=True):
        speedup_row(f"times {name}", rates["packed"], rates[name], target)
