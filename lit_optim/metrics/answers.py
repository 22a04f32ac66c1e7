"""SQuAD's exact match and token F1 (Rajpurkar et al., 2016), each against the best reference."""

import re
import string
from collections import Counter
from collections.abc import Iterable

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def words(answer: str) -> list[str]:
    """In lower case, without punctuation and articles."""
    return re.sub(r"\b(?:an?|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split()


def answer_match(predicted: str, references: Iterable[str]) -> bool:
    return words(predicted) in map(words, references)


def answer_f1(predicted: str, references: Iterable[str]) -> float:
    ours = Counter(words(predicted))

    def f1(theirs: Counter[str]) -> float:
        total = ours.total() + theirs.total()
        return 2 * (ours & theirs).total() / total if total else 1.0

    return max(f1(Counter(words(reference))) for reference in references)
