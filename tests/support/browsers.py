"""Headless Chromium, for the playground's and the report's tests."""

import os
import shutil

import pytest

PHONE, DESKTOP = (390, 844), (1280, 800)


class Browser:
    """One tab of a Selenium driver. `browser[name]` is the element with that id."""

    def __init__(self, driver):
        self.driver = driver

    def __getitem__(self, name):
        return self.driver.find_element("id", name)

    def open(self, url, size=DESKTOP):
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.driver.get(url)

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def each(self, selector, expression="it.textContent"):
        """Return the value of a JavaScript `expression` for every element `it` that matches `selector`."""
        return self.run(f"return [...document.querySelectorAll(arguments[0])].map(it => {expression})", selector)

    def scrolls_sideways(self):
        return self.run("return document.documentElement.scrollWidth > innerWidth")

    def complaints(self):
        """Return the script errors and Content-Security-Policy violations logged since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["source"] != "network"]


@pytest.fixture(scope="module")
def chromium():
    driver_path, binary = shutil.which("chromedriver"), shutil.which("chromium")
    if not driver_path or not binary:
        pytest.skip("needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    quiet = "background-networking", "component-update", "gpu", "quic", "sync", "dev-shm-usage"
    flags = "headless", "no-first-run", *(f"disable-{name}" for name in quiet), *["no-sandbox"] * (os.geteuid() == 0)
    for flag in flags:
        options.add_argument(f"--{flag}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "localhost,127.0.0.1")
        patch.setenv("SE_AVOID_STATS", "true")
        with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as driver:
            yield driver


@pytest.fixture
def browser(chromium):
    """Open a new tab, whose session storage is empty. The test fails if the page logs an error."""
    first = chromium.current_window_handle
    chromium.switch_to.new_window("tab")
    yield (browser := Browser(chromium))
    complaints = browser.complaints()
    chromium.close()
    chromium.switch_to.window(first)
    assert complaints == []
