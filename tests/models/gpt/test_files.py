import json
import pickle
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_optim.errors import InputError
from lit_optim.models.gpt import corpus, store, tokenizer
from lit_optim.models.gpt.batches import Windows, best_fit
from lit_optim.models.gpt.tokenizer import Special, Tokenizer

BPE = Tokenizer(tokenizer.train(["the cat's 12345 hats <|bos|> é\n"] * 9, 300), 300)
CHATS = [["Hi, é?", 'Say "a";\nthen b.'], ["2 + 2", "4"]]
ROWS = [{"Question": prompt, "ANSWER": answer} for prompt, answer in CHATS]
TABLE = 'question{0}answer\nHi{1} é?{0}"Say ""a"";\nthen b."\n2 + 2{0}4\n'


def written(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [Path(name)]


def chats(files):
    return list(corpus.conversations(files, None, None))


@given(st.text() | st.sampled_from(["<|bos|>", "BOS", " 12345 \n\n x"]))
def test_text_comes_back_whole_and_never_as_a_special_token(text):
    (tokens,) = BPE.plain([text])
    assert BPE.decode(tokens) == text
    assert BPE.token_bytes[tokens].sum() == len(text.encode())
    assert all(token < BPE.special(Special.BOS) for token in tokens)


def test_an_existing_tokenizers_special_tokens_stay_text():
    existing = pickle.loads(pickle.dumps(BPE)).bpe
    existing.add_special_tokens(["<|end|>"])
    existing.enable_truncation(2)
    existing.save("tokenizer.json")
    loaded = Tokenizer(tokenizer.load("."), 400)
    assert loaded.plain(["a <|end|>"]) == BPE.plain(["a <|end|>"])
    with pytest.raises(InputError, match="needs a vocab_size of"):
        Tokenizer(loaded.definition, 265)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.JSONL", "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("a.csv", TABLE.format(",", ",").replace("Hi, é?", '"Hi, é?"')),
        ("a.csv", "\ufeffMy questions;\n\n" + TABLE.format(";", ",") + ";\n"),
        ("a.tsv", TABLE.format("\t", ",").replace("\n", "\r\n").replace("question", " Prompt")),
    ],
)
def test_files_as_people_save_them(name, content):
    assert chats(written(name, content)) == CHATS


def test_a_single_column_keeps_its_commas():
    assert [*corpus.documents(written("a.tsv", "Text\na, b\n"), "text")] == [(True, "a, b")]


def test_a_damaged_parquet_page_names_its_file():
    file = Path("a.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"], "answer": ["b"]}), file)
    file.write_bytes(file.read_bytes()[:6] + b"\xff" * 30 + file.read_bytes()[36:])
    with pytest.raises(InputError, match=r"a\.parquet is damaged"):
        chats([file])


def test_parquet_and_messages():
    messages = [
        {"role": role, "content": role[0]} for role in ("system", "User", "assistant", "user")
    ]
    for rows, expected in ((ROWS, CHATS), ([{"messages": messages}], [["s\n\nU", "a"]])):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
        assert chats([Path("a.parquet")]) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{oops", "Expecting"),
        (b"[1]", "each line must hold"),
        (b'{"prompt": "a"}', "expected one field named answer"),
        (b'{"prompt": "a", "answer": null}', "the assistant's content must be text"),
        (b'{"prompt": "\\ud800", "answer": "b"}', ".*surrogate"),
        (b'{"prompt": "\xe9", "answer": "b"}', "this is not UTF-8"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "message 1 must be the user's"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "the conversation has no reply"),
    ],
)
def test_a_malformed_line_is_named(line, message):
    with pytest.raises(InputError, match=rf"a\.jsonl:3: {message}"):
        chats(written("a.jsonl", json.dumps(ROWS[0]).encode() + b"\n\n" + line))


def test_the_cache_follows_the_content_and_survives_an_interrupted_write():
    def tokens(text, fail=False):
        files = written("a.txt", text)

        def pieces():
            yield from corpus.documents(files, "text")
            assert not fail

        return store.document_tokens(pieces(), BPE, store.fingerprint(files)).array.tolist()

    with pytest.raises(AssertionError):
        tokens("the cat", fail=True)
    assert tokens("the cat") == tokens("the cat", fail=True) == BPE.encode("the cat")
    assert tokens("the hats") == BPE.encode("the hats")
    long = "the cat's hats\n" * 20_000
    assert tokens(long) == BPE.encode(long)


@pytest.mark.parametrize("length", [1, 4, 7, 50])
def test_evaluation_has_each_target_once_and_training_rows_do_not_depend_on_the_batch(length):
    tokens = store.document_tokens([(True, "abcdefghijklmnopqrstuvwxyz")], BPE, "letters")
    rows = Windows(tokens, 2, 17, length)
    targets = rows.in_order(torch.arange(-1, len(rows))).targets
    assert targets[targets >= 0].tolist() == tokens.array[3:17].tolist()
    parts = [rows.shuffled(0, 3 * number, 3).input_ids for number in range(4)]
    assert torch.equal(torch.cat(parts), rows.shuffled(0, 0, 12).input_ids)


@given(st.lists(st.integers(1, 20)))
def test_packing_loses_nothing_and_leaves_no_two_rows_that_could_merge(sizes):
    rows = best_fit(sizes, 20)
    loads = sorted(sum(sizes[item] for item in row) for row in rows)
    assert sorted(item for row in rows for item in row) == list(range(len(sizes)))
    assert max(loads, default=0) <= 20 and (len(loads) < 2 or sum(loads[:2]) > 20)
