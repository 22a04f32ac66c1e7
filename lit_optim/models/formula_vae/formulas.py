"""Chemical formulas: as people write them, as exact amounts, and as tokens."""

import functools
import hashlib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

from lit_optim.errors import InputError

SYMBOLS = """
    H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br
    Kr Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho
    Er Tm Yb Lu Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es
    Fm Md No Lr Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og
""".split()  # noqa: SIM905
ATOMIC_NUMBERS = {symbol: number for number, symbol in enumerate(SYMBOLS, 1)}
VOCABULARY = ["<pad>", "<start>", "<end>", *SYMBOLS, *"0123456789()/", *".,+-=:;[]{}*_~"]
TOKENS = {text: token for token, text in enumerate(VOCABULARY)}
PAD, START, END = range(3)
ZERO, OPEN, CLOSE, SLASH = (TOKENS[text] for text in "0()/")
ONE = Fraction(1)
MAX_TOKENS, SLOTS, MAX_CHARACTERS = 60, 12, 1000

# Superscripts are charges or isotopes, so they are not read as amounts.
PLAIN = str.maketrans("₀₁₂₃₄₅₆₇₈₉₊₋₍₎ₓ\u2212\u2013[]{}", "0123456789+-()x--()()")
OFFSET = re.compile(r"(?<=\d)\s*(\+/?-|[-+±])\s*([dxyzδ]|delta)\s*$", re.IGNORECASE)
VARIABLE = re.compile(r"(?<![A-Z])[xyz]|δ|O\s*[XYZ](?![a-z\d.\s]*[a-z\d])|(?!Dy)[A-Z][xyz]|Od")
# These would read as other compositions: Bi2212 as bismuth, CuSO4.5H2O with 4.5 oxygens.
SHORTHAND = re.compile(r"[A-Z][a-z]?-? ?\d{3,4}|YBCO|BSCCO|.*\d\.\d+H2O")
PIECE = re.compile(
    r"""\s*(?:
        (?P<symbol>[A-Z][a-z]?)
      | \((?P<fraction>\d+/\d*[1-9]\d*)\)
      | (?P<number>\d+/\d*[1-9]\d*|\d*[.,]\d+|\d+)
      | (?P<bracket>[()])
    )""",
    re.VERBOSE | re.ASCII,
)


class Unusable(InputError):
    """The message is a reason that many formulas may share."""


@dataclass(frozen=True)
class Formula:
    """`terms` are symbols and amounts, in order. `changes` says what reading did to the text."""

    terms: tuple[tuple[str, Fraction], ...]
    changes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "".join(f"{symbol}{_spelled(amount)}" for symbol, amount in self.terms)

    def tokens(self) -> list[int]:
        """What follows START, through END."""
        texts = (text for symbol, amount in self.terms for text in (symbol, *_spelled(amount)))
        return [*map(TOKENS.__getitem__, texts), END]

    def composition(self) -> int:
        """A 63-bit digest that is blind to the order and the scale of the terms."""
        return self._digest

    @functools.cached_property
    def _digest(self) -> int:
        scale = math.lcm(*(amount.denominator for _, amount in self.terms))
        atoms = {symbol: x.numerator * scale // x.denominator for symbol, x in self.terms}
        total = sum(atoms.values())
        text = " ".join(symbol + str(Fraction(atoms[symbol], total)) for symbol in sorted(atoms))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def decode(tokens: Iterable[int]) -> str:
    return "".join(VOCABULARY[token] for token in tokens if token > END)


@functools.lru_cache(maxsize=2**16)
def parse(text: str) -> Formula:
    if len(text) > MAX_CHARACTERS:
        raise Unusable(f"over {MAX_CHARACTERS} characters")
    text, offsets = OFFSET.subn("", " ".join(text.translate(PLAIN).split()))
    if VARIABLE.search(text):
        raise Unusable("a variable amount")
    if SHORTHAND.fullmatch(text):
        raise Unusable("a short name, or a hydrate without brackets")
    written = _terms(text)
    amounts: dict[str, Fraction] = {}
    for symbol, amount in written:
        amounts[symbol] = amounts[symbol] + amount if symbol in amounts else amount
    changes = {
        "the variable offset was left off": offsets,
        "a repeated element was summed": len(amounts) < len(written),
        "an element with amount 0 was left off": not all(amounts.values()),
    }
    terms = tuple((symbol, amount) for symbol, amount in amounts.items() if amount)
    formula = Formula(terms, tuple(change for change, made in changes.items() if made))
    if not terms:
        raise Unusable("no formula")
    if len(terms) > SLOTS:
        raise Unusable(f"over {SLOTS} elements")
    if len(formula.tokens()) + 1 > MAX_TOKENS:
        raise Unusable(f"over {MAX_TOKENS} tokens")
    return formula


def _terms(text: str) -> list[tuple[str, Fraction]]:
    """With brackets multiplied out. An amount applies to the terms from `scaled` on."""
    terms: list[tuple[str, Fraction]] = []
    opened: list[int] = []
    scaled, position = None, 0
    while piece := PIECE.match(text, position):
        position = piece.end()
        if symbol := piece["symbol"]:
            if symbol not in ATOMIC_NUMBERS:
                raise Unusable("an unknown element")
            scaled = len(terms)
            terms.append((symbol, ONE))
        elif piece["bracket"] == "(":
            opened.append(len(terms))
            scaled = None
        elif piece["bracket"] and opened:
            scaled = opened.pop()
        elif not piece["bracket"] and scaled is not None:
            factor = _number(piece["fraction"] or piece["number"])
            terms[scaled:] = [
                (symbol, factor if x is ONE else x * factor) for symbol, x in terms[scaled:]
            ]
            scaled = None
        else:
            raise Unusable("malformed")
    if opened or position < len(text):
        raise Unusable("malformed")
    return terms


@functools.lru_cache(maxsize=2**14)
def _number(text: str) -> Fraction:
    return Fraction(text.replace(",", "."))


def _spelled(amount: Fraction) -> str:
    above, below = amount.as_integer_ratio()
    return str(above) if below == 1 else f"({above}/{below})"
