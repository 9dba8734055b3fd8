"""Tests of the playground page, in headless Chromium."""

import json
from urllib.parse import urlsplit

import pytest
from fastapi import FastAPI, Response

from tests.clients.recipes import TEMPLATE
from tests.support.browsers import DESKTOP, PHONE, Browser
from tests.support.servers import Script, in_a_thread, until

HOSTILE = '<img src=x onerror="document.title=1"><b>안녕</b> 😀 <script>document.title=1</script>'
MARKDOWN = f"""**Bold** `x` [a link](https://example.test/) [no link](javascript:alert(1)) ![no image](/health)

```html
<b>{"wide " * 60}</b>
```

| left | right |
|---|--:|
| 1 | 2 |
"""
CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "%s"}}</tool_call>'


class Playground(Browser):
    def visit(self, served, size=DESKTOP):
        self.open(served.url, size)
        until(lambda: self["model"].text or self.error)

    @property
    def error(self):
        return self["error"].text

    @property
    def draft(self):
        return self["prompt"].get_attribute("value")

    @property
    def said(self):
        return self.each("#chat > *", "it.innerText.replace(/\\n+/g, '|')")

    def fill(self, name, value):
        self.run("arguments[0].value = arguments[1]", self[name], value)

    def start(self, text):
        self.fill("prompt", text)
        self["prompt"].send_keys("\n")

    def wait(self):
        until(self["send"].is_enabled)

    def say(self, text):
        self.start(text)
        self.wait()

    def answer(self, *results):
        """Type a result for each open call, and press Enter."""
        boxes = self.driver.find_elements("css selector", "#chat textarea")
        for box, result in zip(boxes, results, strict=True):
            box.send_keys(result)
        boxes[-1].send_keys("\n")
        self.wait()

    def record_requests(self):
        self.run("""
            const usual = fetch;
            window.fetch = (path, options) => {
                if (options.body) window.sent = options.body;
                return usual(path, options);
            };""")

    @property
    def sent(self):
        """The last request's body, after `record_requests`."""
        return json.loads(self.run("return window.sent"))


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    (template := folder / "thinking.jinja").write_text("{# <think></think> #}" + TEMPLATE.read_text())
    with in_a_thread(model("talker"), folder / "store.duckdb", chat_template=template) as served:
        yield served


@pytest.fixture
def tab(browser):
    return Playground(browser.driver)


@pytest.fixture
def page(tab, served):
    tab.visit(served)
    return tab


@pytest.fixture
def script(served, monkeypatch):
    """Yield `start(text, free)`, which makes `text` the model's next reply and pauses it after `free` tokens."""
    started = []

    def start(text, free=None):
        started.append(Script(served, monkeypatch, text, free))
        return started[-1]

    yield start
    for each in started:
        each.let_go.set()
    served.until_admitted(0)


def test_a_conversation_streams_escapes_html_and_can_be_stopped(page, served, script):
    assert "torch backend, default config: threads=" in page["config"].text
    first = script(HOSTILE)
    page.say("<i>Hello</i>")
    assert page.said == ["<i>Hello</i>", HOSTILE]
    assert (page.driver.title, page.each("#chat :is(img, b, i, script)")) == ("kogtune", [])
    assert page["tokens"].text == str(first.made)
    assert float(page["first-token"].text.replace(",", "")) > 0

    second = script("one two three four five", free=3)
    page.start("Go on")
    until(lambda: page.said[-1] == "one two three" and page["tokens"].text == "3")  # while the reply is under way
    until(lambda: page["speed"].text[0].isdigit())
    assert HOSTILE in second.prompts[0]
    page["stop"].click()
    served.until_admitted(0)
    second.let_go.set()
    assert second.ended.wait(60)
    assert (second.made, page.said[-1], page.error) == (4, "one two three|Stopped.", "")
    fetched = page.run("return performance.getEntriesByType('resource').map(it => it.name)")
    assert all(name.startswith(served.url) for name in fetched)


def test_markdown_is_rendered_without_fetching_images_or_running_scripts(page, script):
    script(MARKDOWN)
    page.say("**Hello**")
    assert (page.said[0], page.each("#chat strong"), page.each("#chat img")) == ("**Hello**", ["Bold"], [])
    assert page.each("#chat code", "getComputedStyle(it).fontFamily.includes('monospace')") == [True, True]
    assert page.each("#chat td", "getComputedStyle(it).textAlign") == ["left", "right"]
    assert page.each("#chat a", "[it.protocol, it.target]") == [["https:", "_blank"], ["http:", "_blank"]]


def test_on_a_phone_the_chat_has_most_of_the_screen(tab, served, script):
    script(MARKDOWN)
    tab.visit(served, PHONE)
    tab.say("Hello")
    assert tab["chat"].size["height"] > 0.6 * PHONE[1]
    assert not tab.scrolls_sideways()
    assert tab.each("#chat", "it.scrollWidth <= it.clientWidth") == [True]
    assert all(tab.each("#form :is(button, input)", "it.getBoundingClientRect().bottom <= innerHeight"))

    tab["show-settings"].click()
    assert (tab["seed"].is_displayed(), tab["chat"].is_displayed(), tab.scrolls_sideways()) == (True, False, False)
    tab.say("Again")
    assert (tab["seed"].is_displayed(), tab["chat"].is_displayed()) == (False, True)
    tab.fill("tools", "[")
    tab.say("Once more")
    assert tab["tools"].is_displayed()


def test_thoughts_unfold_as_they_stream_then_fold_and_are_sent_back(page, script):
    talk = script(f"<think>one two {HOSTILE}</think>Done", free=5)
    page.start("Hello")
    until(lambda: page.said[-1] == "Thinking…|one two")
    talk.let_go.set()
    page.wait()
    assert page.said[-1] == "Thoughts|Done"
    page.driver.find_element("tag name", "summary").click()
    assert (page.said[-1], page.each("#chat :is(img, b, script)")) == (f"Thoughts|one two {HOSTILE}|Done", [])
    page.record_requests()
    page.say("Again")
    thoughts = f"one two {HOSTILE}"
    assert page.sent["messages"][1] == {"role": "assistant", "content": "Done", "reasoning_content": thoughts}


def test_calls_stream_and_can_be_answered_even_after_a_reload(page, script):
    page["tools-example"].click()
    page.fill("tool_choice", "required")
    talk = script(CALL % "Paris" + "\n" + CALL % "<img src=x>", free=17)
    page.start("Hello")
    until(lambda: page.said[-1].startswith('get_weather {"city'))
    assert ("}" in page.said[-1], page.each("#chat textarea")) == (False, [])
    talk.let_go.set()
    page.wait()
    page.driver.refresh()

    page.record_requests()
    talk.text = "Mild"
    page.answer("<i>sun</i>", "rain")
    calls = 'get_weather {"city": "Paris"}|<i>sun</i>|get_weather {"city": "<img src=x>"}|rain'
    assert (page.said, page.each("#chat :is(img, i, textarea)")) == (["Hello", calls, "Mild"], [])
    _, asked, *results = page.sent["messages"]
    ids = [call["id"] for call in asked["tool_calls"]]
    assert [(it["tool_call_id"], it["content"]) for it in results] == [(ids[0], "<i>sun</i>"), (ids[1], "rain")]
    assert ("tools" in page.sent, "tool_choice" in page.sent) == (True, False)


def test_refused_results_are_kept_and_calls_that_get_none_are_not_sent_back(page, script):
    page["tools-example"].click()
    script(CALL % "Paris")
    page.say("Hello")
    page.fill("temperature", 5000)
    page.answer("sun")
    assert (page.error[:12], len(page.said), page.each("#chat textarea", "it.value")) == ("temperature:", 2, ["sun"])

    page.fill("temperature", "")
    page.fill("max_tokens", 17)
    page.record_requests()
    page.say("Never mind")
    assert page.sent["messages"] == [{"role": "user", "content": "Never mind"}]
    assert page.said[1].endswith("|Not answered.")
    assert ("|This call is incomplete.|Cut off" in page.said[3], page.each("#chat textarea")) == (True, [])


def test_each_setting_is_sent_and_a_bad_one_is_named(page, script):
    sampling = {"temperature": 0.5, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": 0, "max_tokens": 30}
    sampling |= {"presence_penalty": -1, "frequency_penalty": 0.2, "repetition_penalty": 1.1, "reasoning_effort": "low"}
    for name, value in sampling.items():
        page.fill(name, value)
    page["schema-example"].click()
    page.record_requests()
    script(typed := '{"city": "*Oslo*", "population": 7}')
    page.say("Hello")
    assert (page.error, page.each("#chat pre")) == ("", [typed])
    assert page.sent.items() >= sampling.items()
    assert page.sent["response_format"]["json_schema"]["schema"]["required"] == ["city", "population"]

    for name, value, error in [("schema", "{", "JSON schema: this is not valid JSON."), ("seed", "1e17", "Seed: ")]:
        page.fill(name, value)
        page.say("Again")
        assert (page.error.startswith(error), page.draft, len(page.said)) == (True, "Again", 2)


def test_a_reply_that_reaches_a_limit_says_which_and_a_full_chat_points_to_new_chat(page, script):
    script("word " * 99)
    page.fill("max_tokens", 2)
    page.say("Hello")
    assert page.said[-1] == "word word|Cut off at Max tokens. Raise it for longer replies."
    page.fill("max_tokens", 1024)
    page.say("1" * 1980)
    assert page.said[-1].endswith("filled the model's context of 2,048 tokens. Press New chat to go on.")

    page.say("More")
    assert page.error == "This chat has outgrown the model's context of 2,048 tokens. Press New chat to go on."
    page["clear"].click()
    assert (page.said, page.error, page.draft) == ([], "", "More")
    page["send"].click()
    page.wait()
    assert page.said == ["More", ("word " * 99).strip()]

    page["clear"].click()
    page.say("1" * 3000)
    assert "This message is too long" in page.error


def test_a_refused_message_returns_to_the_input_box_and_a_blank_one_is_not_sent(page, script):
    talk = script("Fine")
    page.say(" \n\t")
    assert (page.said, page.error, talk.prompts) == ([], "", [])
    page.fill("temperature", 5000)
    page.say("Too hot")
    assert page.error.startswith("temperature: temperature must be")
    assert (page.said, page.draft) == ([], "Too hot")


def test_a_message_stopped_before_its_reply_is_not_merged_with_the_next(page, served, script):
    talk = script("Fine", free=0)
    page.start("First")
    until(talk.began.is_set)
    page["prompt"].send_keys("Second")
    page["stop"].click()
    page.wait()
    assert (page.said, page.draft) == (["First", "Stopped before the reply began."], "Second")
    talk.let_go.set()
    page["send"].click()
    page.wait()
    assert page.said[2:] == ["Second", "Fine"]
    assert "First" not in talk.prompts[-1]


def test_the_log_follows_a_reply_unless_the_reader_has_scrolled_up(page, script):
    def below_px():
        return page.each("#chat", "it.scrollHeight - it.scrollTop - it.clientHeight")[0]

    talk = script("line\n" * 100 + "END", free=100)
    page.start("Hello")
    until(lambda: page.said[-1].count("line") == 50)
    assert page.each("#chat", "it.scrollTop")[0] > 100
    assert below_px() <= 2
    page.run("document.getElementById('chat').scrollTop = 40")
    talk.let_go.set()
    page.wait()
    assert (page.said[-1].endswith("END"), page.each("#chat", "it.scrollTop")) == (True, [40])
    page.say("Again")
    assert below_px() <= 2


def test_a_reload_keeps_the_chat_even_during_a_reply(page, script):
    script("**Hi**")
    page.say("Hello")
    talk = script("one two three", free=2)
    page.start("Count")
    until(lambda: page.said[-1] == "one two")
    page.driver.refresh()
    assert page.said[:3] == ["Hello", "Hi", "Count"]
    assert page.said[3].startswith("one two|Cut off")
    talk.let_go.set()
    page.say("Go on")
    assert all(words in talk.prompts[-1] for words in ("Hello", "**Hi**", "one two<|im_end|>"))
    page["clear"].click()
    page.driver.refresh()
    assert page.said == []


def test_a_reply_whose_connection_breaks_is_marked(page, served, script):
    script("one two three", free=2)
    page.start("Count")
    until(lambda: page.said[-1] == "one two")
    for connection in list(served.server.server_state.connections):
        connection.loop.call_soon_threadsafe(connection.transport.abort)
    page.wait()
    assert (page.said[-1], page.error) == ("one two|Cut off by an error.", "The connection to the server was lost.")


def test_an_error_that_is_not_json_is_shown_by_its_status(page, monkeypatch):
    monkeypatch.setattr(FastAPI, "__call__", Response("<html>nginx</html>", 502).__call__)
    page.say("Hello")
    assert page.error == "The server answered with an error: 502 Bad Gateway."


def test_the_page_handles_api_keys_and_a_restart_with_another_model(tab, model, db):
    def enter_key(key, outcome):
        tab.fill("key", "")
        tab["key"].send_keys(key + "\t")
        until(outcome)

    with in_a_thread(model("talker"), db, api_key="sesame") as served:
        tab.visit(served)
        assert "needs an API key" in tab.error
        for wrong in ("barley", "ключ"):
            enter_key(wrong, lambda: "refused this API key" in tab.error)
            enter_key("sesame", lambda: (tab["model"].text, tab.error) == ("it", ""))
    tab.say("Hello")
    assert (tab.error.startswith("The server can't be reached"), tab.draft) == (True, "Hello")
    with in_a_thread(model("talker"), db, name="another", port=urlsplit(served.url).port):
        until(lambda: tab["model"].text == "another")


def test_the_header_shows_how_many_drafts_were_kept_and_fits_a_phone(tab, model, tmp_path):
    with in_a_thread(model("talker"), tmp_path / "store.duckdb", speculate=model("talker"), max_context=100) as served:
        tab.visit(served, PHONE)
        tab.say("Hello")
        served.until_admitted(0)
        kept, drafted = (round(served.metric(f"kogtune_{it}_tokens_total")) for it in ("accepted", "drafted"))
        assert (tab["drafts"].text, kept > 0) == (f"{kept} / {drafted}", True)
        assert tab.run("const it = document.querySelector('dl'); return it.scrollWidth <= it.clientWidth")
