"""How examples become one language model's tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lit_optim.errors import import_extra, require
from lit_optim.models.latent_prompt.examples import Example

INSTRUCTION = "Answer the question with a short phrase from the context."
MAX_ANSWER_TOKENS = 32  # before the stop token
MAX_PROMPT_TOKENS = 8192
_USER = "\0"  # marks where the user's text goes


class Tokens(NamedTuple):
    context: list[int]
    question: list[int]
    answer: list[int]  # through the stop token


class Template:
    """Every input ends in the anchor: after a latent, and after text in the model's chat format."""

    def __init__(self, tokenizer: Any, limit: int | None, anchor: str, bos: bool) -> None:
        self.tokenizer, self.anchor_text = tokenizer, anchor.rstrip(" ")
        self.stop = tokenizer.eos_token_id
        require(self.stop is not None, f"{tokenizer.name_or_path} has no end-of-text token.")
        self.anchor = tokenizer(self.anchor_text, add_special_tokens=False).input_ids
        (self._plain_anchor,) = self._plain([self.anchor_text])
        start = [tokenizer.bos_token_id] if tokenizer.bos_token_id is not None else []
        self.after_latent = (start if bos else []) + self.anchor

        before, after = self._frame().split(_USER)
        self.head = tokenizer(before, add_special_tokens=not tokenizer.chat_template).input_ids
        after = after.removesuffix(self.anchor_text)  # the anchor may be the assistant's header
        self.tail = tokenizer(after, add_special_tokens=False).input_ids + self.anchor
        frame = len(self.head) + len(self.tail) + MAX_ANSWER_TOKENS + 1
        self.room = min(limit or MAX_PROMPT_TOKENS, MAX_PROMPT_TOKENS) - frame

    def tokenize(self, examples: Sequence[Example]) -> list[Tokens]:
        """An answer's first token holds the space that parts it from the anchor."""
        lead = self.anchor_text + " " * (not self.anchor_text[-1].isspace())
        contexts, questions = zip(*(example.lines() for example in examples), strict=True)
        distinct = list(dict.fromkeys(contexts))
        context_tokens = dict(zip(distinct, self._plain(distinct), strict=True))
        answers = self._plain([lead + "".join(example.answers[:1]) for example in examples])
        return [
            Tokens(
                context_tokens[context],
                question[: self.room],
                [*answer[len(self._plain_anchor) :][:MAX_ANSWER_TOKENS], self.stop],
            )
            for context, question, answer in zip(
                contexts, self._plain(questions), answers, strict=True
            )
        ]

    def framed(self, text: list[int]) -> list[int]:
        return self.head + text + self.tail

    def full_text(self, tokens: Tokens) -> list[int]:
        """Where the model has no room for both, the context is cut and the question is kept."""
        return tokens.context[: self.room - len(tokens.question)] + tokens.question

    def spell(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def _plain(self, texts: Sequence[str]) -> list[list[int]]:
        """Text that looks like a special token stays text."""
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.tokenizer(list(texts), **options).input_ids

    def _frame(self) -> str:
        plain = f"{INSTRUCTION}\n{_USER}"
        if not self.tokenizer.chat_template:
            return plain

        def chat(**turns: str) -> str:
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )

        try:
            return chat(system=INSTRUCTION, user=_USER)
        except import_extra("jinja2", "latent").TemplateError:  # it has no system role
            return chat(user=plain)
