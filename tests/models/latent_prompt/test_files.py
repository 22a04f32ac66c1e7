import json
from pathlib import Path

import pytest
import torch

from lit_optim.errors import InputError
from lit_optim.metrics.answers import answer_f1, answer_match
from lit_optim.models.latent_prompt import LatentPrompt, QuestionData, examples
from lit_optim.models.latent_prompt.frozen import FrozenLM
from tests.helpers import assert_identical, shared_file
from tests.models.latent_prompt.tiny import attached, files, ragged, tiny

ROW = {"Context": "Zoë\nsings.", "question": "Who?", "title": "T"}
QAS = [{"question": "Who?", "answers": [{"text": "Zoë", "answer_start": 0}]}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps({"data": [{"title": "T", "paragraphs": [{**ROW, "qas": QAS}]}]})),
        ("a.JSON", "\ufeff" + json.dumps([ROW | {"answers": {"text": ["Zoë"]}}], indent=2)),
        ("a.jsonl", "\r\n" + json.dumps(ROW | {"answers": ["Zoë"]}) + "\r\n\r\n"),
        ("a.json", 2 * (json.dumps(ROW | {"answer": "Zoë"}) + "\n")),
        ("a.csv", "My quiz\nTitle;Context;Question;Answer\nT;Zoë sings.;Who?;Zoë\n"),
        ("a.tsv", "title\tcontext\tquestion\tanswers\nT\tZoë sings.\tWho?\t{'text': ['Zoë']}\n"),
    ],
)
def test_every_layout_gives_the_same_example(name, text):
    Path(name).write_text(text)
    assert set(examples.read(name)) == {("Zoë sings.", "Who?", ("Zoë",), examples._digest("T"))}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"data": [\n{"title"', "a.json:2"),
        ("a.json", '{"data": [{"paragraphs": [{"context": "c"}]}]}', "paragraph 1, qas"),
        ("a.json", "3", "list of JSON objects"),
        ("a.jsonl", '\n{"context": "c", "query": "q"}', "a.jsonl:2.*'question'.*query"),
        ("a.jsonl", json.dumps(ROW | {"answers": [{"span": 1}]}), "`text`"),
        ("a.jsonl", json.dumps(ROW), "No question .* has `answers`"),
        ("a.csv", "context,question,answers\nc,q,{'text': array(['a'])}", "a.csv:2.*as JSONL"),
        ("a.jsonl", "", "no questions"),
    ],
)
def test_malformed_files(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(InputError, match=message):
        QuestionData(train_path=name).setup("fit")


@pytest.mark.parametrize("source", [None, "text/dev-v1.1.json"])
def test_splits_share_no_article(source):
    data = QuestionData(train_path=source and shared_file(source))
    splits = [data.examples(name) for name in ("train", "val", "test")]
    assert sum(map(len, splits)) == (10_570 if source else 1024)
    for field in ("article", "context"):
        sets = [{getattr(example, field) for example in split} for split in splits]
        assert len(set.union(*sets)) == sum(map(len, sets))


def test_articles_of_a_validation_file_are_not_trained_on():
    Path("val.jsonl").write_text(
        Path(ragged("all.jsonl", 40)).read_text().splitlines()[0][:-1] + ', "title": "Its own"}'
    )
    data = QuestionData(train_path="all.jsonl", val_path="val.jsonl")
    others = data.examples("train") + data.examples("test")
    assert data.examples("val")[0].context not in {example.context for example in others}


def test_the_teacher_runs_again_only_if_something_changed(folder, monkeypatch):
    calls, plain = [], FrozenLM.final_states
    monkeypatch.setattr(FrozenLM, "final_states", lambda *args: calls.append(1) or plain(*args))

    def teacher(source=folder, salt="", **options):
        calls.clear()
        data = files(train_path=ragged("own.jsonl", salt=salt))
        return [x.clone() for x in attached(tiny(source, ["base"], **options), data).teachers[0]]

    first = teacher()
    assert_identical(teacher(), first)
    assert not calls
    (cache,) = Path("cache").rglob("*.pt")
    cache.write_bytes(cache.read_bytes()[:200])
    assert_identical(teacher(), first)

    changed = FrozenLM(str(folder / "base"), torch.device("cpu"), torch.float32)
    changed.embed.weight[5, 5] += 1e-3
    changed.model.save_pretrained("base"), changed.tokenizer.save_pretrained("base")
    for options in ({"salt": "x"}, {"anchor": "A:"}, {"source": Path()}):
        teacher(**options)
        assert calls


def test_models_that_cannot_be_loaded():
    Path("custom").mkdir()
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}
    Path("custom/config.json").write_text(json.dumps(config))
    Path("custom/code.py").write_text("open('ran', 'w')")
    for name in ("custom", "./no/such/folder"):
        with pytest.raises(InputError, match=f"Cannot load '{name}'"):
            LatentPrompt([name])
    assert not Path("ran").exists()


def test_answer_scores():
    assert answer_match("The  Cat!", ["dog", "cat"])
    assert not answer_match("cat cat", ["cat"])
    assert answer_f1("cat cat dog", ["fish", "cat cat"]) == pytest.approx(0.8)
    assert answer_f1("", ["cat"]) == 0
