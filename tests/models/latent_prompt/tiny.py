"""Two random language models with different tokenizers, and a text encoder."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers as hf

from lit_optim.models.latent_prompt import LatentPrompt, QuestionData, examples
from tests.helpers import make_trainer

CHAT = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SMALL = {"slots": 3, "width": 16, "heads": 2, "depth": 1}


def tokenizer(size, **options):
    bpe = tokenizers.ByteLevelBPETokenizer()
    texts = [f"{x.text()}Answer: {x.answers[0]}" for x in examples.look_up_task()[::9]]
    bpe.train_from_iterator(texts, size, special_tokens=["<s>", "</s>"], show_progress=False)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        **options,
    )


def save_models(folder):
    torch.manual_seed(0)
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    shape |= {"bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.2}
    capped = {"num_key_value_heads": 1, "head_dim": 8, "final_logit_softcapping": 2.0}
    configs = {
        "chat": hf.LlamaConfig(vocab_size=330, hidden_size=16, **shape),
        "base": hf.GPT2Config(vocab_size=270, hidden_size=24, n_positions=256, **shape),
        "capped": hf.Gemma2Config(vocab_size=270, hidden_size=16, **shape, **capped),
        "encoder": hf.BertConfig(vocab_size=270, hidden_size=12, **shape),
    }
    for name, config in configs.items():
        kind = hf.AutoModel if name == "encoder" else hf.AutoModelForCausalLM
        kind.from_config(config).save_pretrained(folder / name)
        chat = CHAT if name == "chat" else None
        tokenizer(config.vocab_size, chat_template=chat).save_pretrained(folder / name)
    return folder


def tiny(folder, names=("chat", "base"), **options):
    torch.manual_seed(0)
    return LatentPrompt([str(folder / name) for name in names], **SMALL | options)


def ragged(path="ragged.jsonl", count=12, salt=""):
    rows = [
        {
            "context": f"{salt}{path} {n}. " + "The pet is cat. " * (n % 5),
            "question": "What is the pet?",
            "answers": [["cat", "x", "the red horse of Rome, in Tokyo", "tea"][n % 4], "dog"],
        }
        for n in range(count)
    ]
    Path(path).write_text("\n".join(map(json.dumps, rows)))
    return path


def files(batch_size=4, **options):
    paths = {f"{name}_path": ragged(f"{name}.jsonl") for name in ("train", "val", "test")}
    return QuestionData(batch_size, **paths | options)


def attached(model, data):
    """The training split, ready for calls by hand."""
    data.trainer = model.trainer = trainer = make_trainer()
    trainer.strategy.connect(model)
    model.to(trainer.strategy.root_device).setup("fit")
    return data.split("train")
