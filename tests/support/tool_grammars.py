"""Tools with awkward schemas, and a small vocabulary that walks through their grammars."""

import random
from functools import cache

import numpy as np
from jsonschema import Draft202012Validator

from kogtune.engine.structured.compiler import GrammarCompiler
from kogtune.engine.structured.constraints import Constraint
from kogtune.engine.text.fragments import Fragment
from kogtune.server.tools.choice import ToolChoice
from kogtune.server.tools.grammar import tool_constraint
from tests.support.replies import Called, Vocabulary, tool, with_special

TAGS = "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
GEMMA_TAGS = "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"
HARMONY_TAGS = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
# Tokens that lead a random walk into the parsers' corners.
WORDS = [
    *TAGS,
    *GEMMA_TAGS[:3],
    *("<function=", "</function>", "<parameter=", "</parameter>", "\n</parameter>", "\n</parameter>\n</function>"),
    *('{"name": "', '{"name": "find"', "find", "None", "null", "True", "12", '"', '"}', "}", "]", ", ", "\n", "안"),
]
REQUIRED, AUTO = ToolChoice(required=True), ToolChoice()


def closed(required=None, **properties):
    return {"properties": properties, "required": required or list(properties), "additionalProperties": False}


FIND = closed(["city"], city={"type": "string"}, days={"type": "integer", "minimum": 1, "maximum": 9})
SCHEMAS = {
    "find": FIND,
    "find-all": None,
    "texts": closed(
        short={"type": "string", "minLength": 2, "maxLength": 3},
        filled={"type": ["string", "null"], "minLength": 5},
        unit={"enum": ["1", 'a"\\\n/', None]},
        code={"type": "string", "pattern": "^[a-c]{2}$"},
        note={"anyOf": [{"type": "string"}, {"type": "null"}]},
    ),
    "unions": closed(
        plain={"type": ["string", "integer", "array"]},
        bounded={"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 100, "maximum": 200}]},
        flag={"type": ["boolean", "null"]},
        sure={"const": True},
        anything={},
    ),
    "tree": {"$ref": "#/$defs/node", "$defs": {"node": closed(["n"], n={"enum": [1]}, next={"$ref": "#/$defs/node"})}},
    "lists": closed(a={"type": "array", "items": {"type": "string"}, "maxItems": 2}, b={"$ref": "#/properties/a"}),
    "counts": {"additionalProperties": {"type": "boolean"}},
    'a "b" \\ /안/ %json {': closed(**{'"<k\\ /*': {"const": "v"}}),
}
STRICT = [tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]
LOOSE = [tool(name, schema) for name, schema in SCHEMAS.items()]
PARIS = Called("find", {"city": "Paris"})
ANSWER = closed(name={"type": "string", "maxLength": 2}, legs={"enum": [2, 4]})
TYPED = Constraint.json_schema(ANSWER | {"type": "object"})


def is_valid(call):
    return Draft202012Validator(SCHEMAS[call.name] or closed()).is_valid(call.arguments)


class Model:
    """A small vocabulary, which follows a grammar at random or along a given text. Token 0 ends a reply."""

    def __init__(self, has_tag_tokens):
        self.tags = TAGS + GEMMA_TAGS + HARMONY_TAGS if has_tag_tokens else ()
        self.texts = ["<|return|>", *self.tags, *map(chr, range(32, 127)), *WORDS]
        self.tokenizer = Vocabulary([text.encode() for text in self.texts])
        self.tokenizer.special_tokens = frozenset(range(len(self.tags) + 1))
        self.tokenizer.markers = {self.texts[token]: token for token in self.tokenizer.special_tokens}
        self.compiler = GrammarCompiler(self.tokenizer, len(self.texts), [0])

    def grammar(self, tool_format, tools, choice, response=None):
        return self.compiler.compile(tool_constraint(tool_format, self.compiler, tools, choice, response))

    def walk(self, grammar, seed):
        """Return a random reply's fragments, or None if it doesn't end soon."""
        chance, matcher, fragments = random.Random(seed), grammar.matcher(), []
        for _ in range(600):
            allowed = self._allowed(matcher)
            words = [token for token in allowed if self.texts[token] in WORDS or not token]
            if not (token := chance.choice(words if words and chance.random() < 0.6 else allowed)):
                return fragments
            matcher.consume(token)
            fragments.append(Fragment(self.texts[token], token in self.tokenizer.special_tokens))
        return None

    def allows(self, grammar, text):
        matcher = grammar.matcher()
        for piece, is_tag in with_special(text, ["<|return|>", *self.tags]):
            for token in map(self.texts.index, [piece] if is_tag else piece):
                if token not in self._allowed(matcher):
                    return False
                matcher.consume(token)
        return 0 in self._allowed(matcher)

    def _allowed(self, matcher):
        words = np.zeros(-(-len(self.texts) // 32), np.int32)
        matcher.fill_mask(words)
        assert matcher.error is None
        return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little")).tolist()


model_with = cache(Model)
