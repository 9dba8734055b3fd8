"""A made-up vocabulary of any size, in which `shape:` models write their constrained replies.

The time that a mask takes depends on the vocabulary's trie, and above all on the tokens that can end a JSON string. So
the kinds of token, and their shares, follow those of a byte-level BPE vocabulary.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from random import Random

from kogtune.engine.text.tokenizer import ByteTokenizer

_END = b"<|end|>"
_LETTERS = "eeeetttaaaoooiiinnnsssrrrhlldcumfpgwybvk"
_LONGEST_STEM = 12
_PUNCTUATION = [*'"""\'\'()))[]]{}}...,,,::;-_=/\\*<>!?#$%&+@|`']
_SCRIPTS = range(0x430, 0x450), range(0x627, 0x64B), range(0x3041, 0x3094), range(0x4E00, 0x5600)


class SyntheticTokenizer(ByteTokenizer):
    """The first 256 tokens are the bytes, and the last is an end token. The same size always gives the same tokens."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.end_token, self.special_tokens, self._size = size - 1, frozenset([size - 1]), size

    def token_bytes(self, token: int, is_first: bool = False) -> bytes:
        return self._pieces[token]

    @cached_property
    def _pieces(self) -> list[bytes]:
        random, count = Random(0), self._size - 1
        pieces = dict.fromkeys(bytes([byte]) for byte in range(256))
        for make, share in _KINDS:
            goal = min(len(pieces) + int(share * count), count)
            for _ in range(20 * (goal - len(pieces))):  # a kind may have fewer pieces than its share
                if len(pieces) < goal:
                    pieces[make(random).encode()] = None
        words = _words(random)
        while len(pieces) < count:
            pieces[next(words).encode()] = None
        return [*list(pieces)[:count], _END]


def _words(random: Random) -> Iterator[str]:
    """Yield words without end. As in a BPE, each is an earlier one with a few more letters, so the trie stays small."""
    stems = [space + letter for letter in _LETTERS for space in ("", " ", " ")]
    stems += [stem.upper() for stem in stems[::2]]
    while True:
        stem = stems[int(len(stems) * random.random() ** 2)]  # the early ones, which are short, more often
        word = stem + "".join(random.choices(_LETTERS, k=random.randint(1, 3)))
        if len(word) <= _LONGEST_STEM:
            stems.append(word)
        yield word


def _foreign_word(random: Random) -> str:
    return random.choice(("", " ")) + "".join(map(chr, random.choices(random.choice(_SCRIPTS), k=random.randint(1, 3))))


def _punctuation(random: Random) -> str:
    run = "".join(random.choices(_PUNCTUATION, k=random.randint(1, 3)))
    return random.choice(("", "", " ")) + run + random.choice(("", "", "", "\n", "\n\n"))


def _digits(random: Random) -> str:
    return "".join(random.choices("0123456789", k=random.randint(2, 3)))


def _whitespace(random: Random) -> str:
    return "\n" * random.randint(0, 3) + random.choice("  \t") * random.randint(1, 64)


_KINDS: list[tuple[Callable[[Random], str], float]] = [
    (_punctuation, 0.035),
    (_digits, 0.009),
    (_whitespace, 0.004),
    (_foreign_word, 0.15),
]
