"""Stands in for a model: picks tokens at random from those that a grammar's masks allow."""

import random

import numpy as np

from kogtune.engine.structured.compiler import GrammarCompiler
from kogtune.engine.text.detokenizer import Detokenizer

_CLOSERS = b'"]},'


class Walker:
    def __init__(self, tokenizer, vocab, end_tokens):
        self.tokenizer, self.vocab = tokenizer, vocab
        self.compiler = GrammarCompiler(tokenizer, vocab, end_tokens)
        spelled = [tokenizer.token_bytes(token) or b"" for token in range(vocab)]
        self._bytes = {data[0]: token for token, data in enumerate(spelled) if len(data) == 1}
        closers = [token for token, data in enumerate(spelled) if data and data[0] in _CLOSERS]
        self._favoured = np.array([*closers, *tokenizer.markers.values(), *end_tokens])

    def allowed(self, matcher):
        """Return a flag for each token."""
        matcher.fill_mask(words := np.empty(-(-self.vocab // 32), np.int32))
        return np.unpackbits(words.view(np.uint8), count=self.vocab, bitorder="little")

    def tokens(self, constraint, seed, limit=200):
        """Return a random reply without its end token, or None if it doesn't end. It leans towards ending."""
        matcher, chooser, tokens = self.compiler.compile(constraint).matcher(), random.Random(seed), []
        while len(tokens) < limit:
            allowed = self.allowed(matcher)
            assert matcher.error is None
            favoured = self._favoured[allowed[self._favoured] > 0]
            token = int(chooser.choice(favoured if len(favoured) and chooser.random() < 0.3 else allowed.nonzero()[0]))
            if token in self.compiler.end_tokens:
                return tokens
            matcher.consume(token)
            tokens.append(token)
        return None

    def texts(self, constraint, count=4):
        """Return the text of the random replies that end, of which there must be one."""
        walks = [self.tokens(constraint, seed) for seed in range(count)]
        assert any(tokens is not None for tokens in walks)
        return [self.text(tokens) for tokens in walks if tokens is not None]

    def text(self, tokens):
        detokenizer = Detokenizer(self.tokenizer, keeps_space=True)
        return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()

    def spelled(self, text):
        return [self._bytes[byte] for byte in text.encode()]

    def accepts(self, constraint, text):
        """Return whether a reply may be this text, one byte a token, or these tokens."""
        matcher = self.compiler.compile(constraint).matcher()
        for token in self.spelled(text) if isinstance(text, str) else text:
            if not self.allowed(matcher)[token]:
                return False
            matcher.consume(token)
        return bool(self.allowed(matcher)[min(self.compiler.end_tokens)])
