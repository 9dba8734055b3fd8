"""The playground, in headless Chromium."""

import os
import shutil

import pytest
from servers import Script, in_a_thread, until

HOSTILE = '<img src=x onerror="document.title=1"><b>안녕</b> 😀 &amp;\n  <script>document.title=1</script>'


@pytest.fixture
def browser(monkeypatch):
    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
    driver, chromium = shutil.which("chromedriver"), shutil.which("chromium")
    if not driver or not chromium:
        pytest.skip("needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    quiet = "background-networking", "component-update", "gpu", "quic", "sync", "dev-shm-usage"
    for flag in (
        "headless",
        "no-first-run",
        *(f"disable-{name}" for name in quiet),
        *["no-sandbox"] * (os.geteuid() == 0),
    ):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def test_a_conversation(browser, model, db, monkeypatch):
    def element(name):
        return browser.find_element("id", name)

    def said():
        return browser.execute_script("return [...document.querySelectorAll('#chat > *')].map(it => it.textContent)")

    def say(text):
        element("prompt").clear()
        element("prompt").send_keys(text + "\n")

    with in_a_thread(model("talker"), db, api_key="sesame") as served:
        script = Script(served, monkeypatch, HOSTILE)
        browser.get(served.url)
        until(lambda: "API key" in element("error").text)
        element("key").send_keys("sesame\t")
        until(lambda: element("model").text == "it")
        assert "torch backend, default config: threads=" in element("config").text

        say("<i>Hello</i>")
        until(lambda: said() == ["<i>Hello</i>", HOSTILE] and element("send").is_enabled())
        assert (browser.title, browser.find_elements("css selector", "#chat p *")) == ("kogtune", [])
        assert element("tokens").text == str(script.made)
        assert float(element("first-token").text.replace(",", "")) > 0

        script = Script(served, monkeypatch, "one two three four five", free=3)
        say("Go on")
        until(lambda: said()[-1] == "one two three" and element("tokens").text == "3")  # while the reply is under way
        until(lambda: element("speed").text[0].isdigit())
        assert HOSTILE in script.prompts[0]
        element("stop").click()
        served.until_admitted(0)
        script.let_go.set()
        assert script.ended.wait(60)
        assert script.made == 4

        browser.execute_script("document.getElementById('temperature').value = 5000")
        say("Too hot")
        until(lambda: "temperature must be" in element("error").text)
        assert (len(said()), element("prompt").get_attribute("value")) == (4, "Too hot")
        element("clear").click()
        assert said() == []

        fetched = browser.execute_script("return performance.getEntriesByType('resource').map(it => it.name)")
        assert all(name.startswith(served.url) for name in fetched)
        assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []
