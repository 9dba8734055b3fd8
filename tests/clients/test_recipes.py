"""Runs each recipe in docs/clients.md, and its streamed twin, against a server whose model follows a script."""

import json

import numpy as np
import pytest

from tests.clients import recipes
from tests.support.markers import slow_case
from tests.support.servers import Script, in_a_thread

WEATHER = {"city": "Paris", "celsius": 18}
RESULT, ANSWER = "18 degrees Celsius and sunny in Paris", "It is mild and bright."


def call(name, arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


CALL = call("get_weather", {"city": "Paris"})
# What the model says after the round trip, for a typed result. pydantic-ai and LangChain take that as a tool's call.
TYPED = {
    "openai_chat_completions": [json.dumps(WEATHER)],
    "openai_responses": [json.dumps(WEATHER)],
    "anthropic": [json.dumps(WEATHER)],
    "openai_agents_sdk": [CALL, json.dumps(WEATHER)],
    "pydantic_ai": [CALL, call("final_result", WEATHER)],
    "langchain": [CALL, call("Weather", WEATHER)],
    "litellm": [json.dumps(WEATHER)],
}
QUICK = "openai_chat_completions", "openai_responses", "anthropic"


def over_chat_completions(client):
    return recipes.whole(client).replace("OpenAIResponsesModel", "OpenAIChatModel")


CASES = [
    (client, form) if client in QUICK and form is recipes.whole else slow_case(client, form)
    for client in recipes.RECIPES
    for form in (recipes.whole, recipes.streamed)
] + [slow_case("pydantic_ai", over_chat_completions)]


class Dialogue(Script):
    """Gives each request the next of `replies`, and keeps its grammar."""

    def __init__(self, served, monkeypatch, replies):
        super().__init__(served, monkeypatch, "")
        self._replies, self._words, self.grammars = iter(replies), -(-len(self._tokenizer) // 32), []

    def _submit(self, request, on_token):
        self.text = next(self._replies)
        self.grammars.append(request.grammar)
        return super()._submit(request, on_token)

    def allows(self, grammar, text):
        """Return whether constrained decoding could have written `text`, and then ended."""
        if grammar is None:
            return True
        matcher, mask, end = grammar.matcher(), np.zeros(self._words, np.int32), self._tokenizer.eos_token_id
        for token in [*self._tokenizer.encode(text), end]:
            matcher.fill_mask(mask)
            if matcher.error or not mask[token // 32] >> token % 32 & 1:
                return False
            if token != end:
                matcher.consume(token)
        return True


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    store = tmp_path_factory.mktemp("store") / "store.duckdb"
    with in_a_thread(model("talker"), store, name=recipes.NAME, chat_template=recipes.TEMPLATE) as served:
        yield served


def test_the_page_has_a_recipe_for_each_client():
    assert list(recipes.RECIPES) == list(TYPED)


@pytest.mark.parametrize(("client", "form"), CASES)
def test_a_client_makes_a_round_trip_and_gets_a_typed_result(client, form, served, monkeypatch, tmp_path):
    replies = [CALL, ANSWER, *TYPED[client]]
    model = Dialogue(served, monkeypatch, replies)
    assert recipes.run(form(client), served.url, tmp_path) == [ANSWER, "Weather(city='Paris', celsius=18)"]
    assert '"get_weather", "arguments": {"city": "Paris"}' in model.prompts[1]
    assert RESULT in model.prompts[1]

    assert [model.allows(*it) for it in zip(model.grammars, replies, strict=True)] == [True] * len(replies)
    for mistake in ANSWER, replies[-1].replace("18", '"mild"'):
        assert not model.allows(model.grammars[-1], mistake)
