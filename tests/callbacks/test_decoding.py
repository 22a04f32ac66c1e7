"""TrueARExactMatch and KVCacheEval."""

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from lit_optim import generate
from lit_optim.callbacks import EMA, DecodingTask, KVCacheEval, TrueARExactMatch
from lit_optim.errors import InputError
from tests.generation.models import VOCABULARY, Tiny, build
from tests.helpers import Hooks, Record, Regressor, loader, make_trainer, on_two_ranks

pytestmark = pytest.mark.filterwarnings("error:TrueARExactMatch", "error:KVCacheEval")
KEYS = ("val/ar_exact_match", "val/tf_exact_match")


class Wrapper(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        if isinstance(self.model, Tiny):
            return F.cross_entropy(self.model(batch[:, :-1])[:, :-1].mT, batch[:, 1:-1])
        return self.model(**batch).loss

    def validation_step(self, batch):
        if isinstance(batch, dict):
            batch.pop("labels", None)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


def examples(model, count=11, left=False):
    """Every third answer is the model's own. The others have one token changed."""
    rows, random = [], torch.Generator().manual_seed(0)
    for row in range(count):
        prompt = torch.randint(3, VOCABULARY, (2 + row % 4,), generator=random).tolist()
        answer = generate(model, [prompt], max_new_tokens=2 + row % 5, stop_tokens=[])[0].tolist()
        if row % 3:
            answer[row % len(answer)] = 3 + (answer[row % len(answer)] == 3)
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            tokens, labels = prompt, answer
        else:
            tokens, labels = prompt + answer, [-100] * len(prompt) + answer
        columns = {"input_ids": tokens, "attention_mask": [1] * len(tokens), "labels": labels}
        for name, values in columns.items():
            fill = [-100 * (name == "labels")] * (12 - len(values))
            columns[name] = torch.tensor(fill + values if left else values + fill)
        rows.append(columns)
    return rows


def validated(model, data, *callbacks, **options):
    trainer = make_trainer(*callbacks, **options)
    return trainer.validate(Wrapper(model), DataLoader(data, 4), verbose=False)[0]


def texts(tag):
    events = EventAccumulator("lightning_logs/version_0").Reload().Tensors(f"{tag}/text_summary")
    return [event.tensor_proto.string_val[0].decode() for event in events]


@pytest.mark.parametrize(
    ("kind", "left"), [("llama", False), ("gpt2", True), ("t5", False), ("decoder", False)]
)
@pytest.mark.parametrize("batch_tokens", [1, 30, 1000])
def test_both_scores_are_the_known_one(kind, left, batch_tokens, device):
    model = build(kind, **({"pad_token_id": None} if kind == "t5" else {}))
    data = examples(model, left=left)
    data.insert(5, data[0] | {"labels": torch.full((12,), -100)})
    scores = validated(model.train(), data, TrueARExactMatch(batch_tokens=batch_tokens))
    assert scores == pytest.approx(dict.fromkeys(KEYS, 4 / 11))


def scores_on_this_rank():
    model = build("decoder")
    return [
        validated(model, examples(model, count), TrueARExactMatch(max_samples=most))
        for count, most in ((11, 2000), (11, 7), (1, 2000))
    ]


def test_each_row_counts_once_over_two_ranks():
    for scores in on_two_ranks(scores_on_this_rank):
        assert scores == [pytest.approx(dict.fromkeys(KEYS, x)) for x in (4 / 11, 3 / 7, 1)]


def test_a_broken_causal_mask_is_perfect_under_teacher_forcing_and_is_called_a_leak():
    def task(module, batch):
        return DecodingTask(module.model.forward, batch[:, :1], batch[:, 1:])

    def data(count):  # random tokens, which only a leak can predict, and then an end
        tokens = F.pad(torch.randint(3, 9, (count, 5)), (0, 1), value=2)
        return DataLoader(tokens, 64)

    model, callback = Wrapper(Tiny("leak")), TrueARExactMatch(task)
    model.training_step = lambda x: F.cross_entropy(model.model(x[:, :-1]).mT, x[:, 1:])
    trainer = make_trainer(callback)
    with pytest.warns(UserWarning, match="the model leaks"):
        trainer.fit(model, data(64 * 150), data(200))
    assert trainer.callback_metrics[KEYS[0]] < 0.02 and trainer.callback_metrics[KEYS[1]] > 0.98
    assert callback.leaks


@pytest.mark.parametrize("ema_first", [True, False])
def test_monitors_see_the_score_of_the_average_on_a_fixed_subset(ema_first):
    model, logger, seen = build("llama"), Record(), []
    data = examples(model, 12)

    def freeze(trainer, module, *_):  # the average keeps the weights that wrote the answers
        module.trainer.optimizers[0].param_groups[0]["lr"] = float(trainer.global_step > 0)
        seen.append(trainer.global_step)

    callbacks = [
        EMA(1 - 1e-9, warmup=False),
        TrueARExactMatch(max_samples=7, every_n_validations=2),
    ]
    saver, stopper = (
        ModelCheckpoint(monitor=KEYS[0], mode="max"),
        EarlyStopping(KEYS[0], 0, 4, mode="max"),
    )
    trainer = make_trainer(
        *callbacks[:: 1 if ema_first else -1],
        *(saver, stopper, Hooks(on_train_batch_start=freeze)),
        **{"logger": logger, "max_epochs": 9, "num_sanity_val_steps": 1},
    )
    shuffled = DataLoader(data, 4, shuffle=True, generator=torch.Generator().manual_seed(0))
    trainer.fit(Wrapper(model), DataLoader(data, 4), shuffled)
    assert len(seen) == 15 and saver.best_model_score > 0
    assert logger.values[KEYS[0]] == [saver.best_model_score] * 3


def test_misses_and_samples_are_shown_as_plain_text():
    class Tokenizer:
        def encode(self, text):
            return [3 + len(word) for word in text.split()]

        def decode(self, tokens):
            return "\r# ".join(map(str, tokens))

    model = build("llama")
    callbacks = TrueARExactMatch(tokenizer=Tokenizer()), KVCacheEval(["a bb"], None, Tokenizer())
    validated(model, examples(model), *callbacks, logger=True)
    (misses,), (samples,) = texts("val/ar_misses"), texts("generation/samples")
    assert misses.count("decoded:") == 4 and samples.startswith("    prompt:  4\n    # 5\n")
    assert all(line.startswith("    ") for line in (misses + samples).splitlines() if line)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("kind", ["llama", "t5", "decoder"])
def test_a_sound_cache_passes(kind, precision, device):
    model = build(kind, **({"initializer_factor": 1.0} if kind == "t5" else {}))
    values = validated(model, examples(model), KVCacheEval(max_new_tokens=9), precision=precision)
    assert values.pop("generation/cache_max_error") < (0.5 if precision == "bf16-true" else 1e-3)
    assert len(values) == 3 and all(value > 0 for value in values.values())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_position_bug_in_the_cache_is_caught(precision, device):
    model, callback = build("decoder", fault="position"), KVCacheEval()
    model.position.weight.data *= 0.02
    with pytest.warns(UserWarning, match="cache is wrong. From new token 2 on"):
        validated(model, examples(model), callback, precision=precision)
    assert callback.cache_is_wrong


@pytest.mark.parametrize("labelled", [True, False])
def test_plain_text_is_prompted_with_its_first_half(labelled):
    tokens = torch.arange(3, 9)
    data = [{"input_ids": tokens} | ({"labels": tokens} if labelled else {})]
    validated(build("llama"), data, KVCacheEval(max_new_tokens=2), logger=True)
    assert "prompt:  [3, 4, 5]\n" in texts("generation/samples")[0]


def test_what_is_missing_is_named():
    with pytest.raises(InputError, match=r"Regressor has 0\. Pass `task`"):
        make_trainer(KVCacheEval()).fit(Regressor(), loader())
    tokens = torch.arange(3, 9)
    for row, message in [
        ({"text": tokens}, "no `input_ids`"),
        ({"input_ids": tokens}, "needs `labels`"),
        ({"input_ids": tokens, "labels": tokens + 1}, "unshifted"),
        ({"input_ids": tokens, "labels": tokens * 0 - 100}, "no validation row"),
        (dict.fromkeys(["input_ids", "labels"], tokens.repeat(12)), "context limit"),
    ]:
        with pytest.raises(InputError, match=message):
            validated(build("llama"), [row], TrueARExactMatch())
