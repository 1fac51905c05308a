"""Drives the HTML report in a real browser."""

import contextlib
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

DISABLED_FEATURES = [
    "gpu",
    "quic",
    "background-networking",
    "component-update",
    "sync",
    "dev-shm-usage",
]


class Page:
    """The report in the browser. Elements are found by CSS selector."""

    def __init__(self, driver):
        self.driver = driver

    def open(self, path):
        self.driver.get(path.as_uri())
        self.wait("#count:not(:empty)")

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def wait(self, selector):
        """Waits until an element matches, and returns the first."""
        return WebDriverWait(self.driver, 60, 0.02).until(lambda _: self.all(selector))[0]

    def texts(self, selector):
        return [each.get_attribute("textContent") for each in self.all(selector)]

    def choose(self, **values):
        """Sets these filters, and returns the number of episodes that pass all filters."""
        for name, value in values.items():
            Select(self.wait(f"[name={name}]")).select_by_value(value)
        return int(self.wait("#count").text.replace("No episodes", "0").split()[-1])

    @contextlib.contextmanager
    def on_a_phone(self):
        screen = {"width": 375, "height": 600, "deviceScaleFactor": 2, "mobile": True}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        try:
            yield
        finally:
            self.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})

    def box(self, selector):
        """The position and size in the window of the first matching element."""
        script = "return arguments[0].getBoundingClientRect().toJSON()"
        return self.driver.execute_script(script, self.wait(selector))

    def show_tokens(self):
        self.wait("#episode button:nth-of-type(2)").click()


@contextlib.contextmanager
def chromium():
    """A headless browser that can reach no host."""
    browser = shutil.which("chromium")
    program = shutil.which("chromedriver")
    if not (browser and program):
        assert "CI" not in os.environ, "CI needs chromium and chromedriver"
        pytest.skip("chromium or chromedriver is missing")
    settings = webdriver.ChromeOptions()
    settings.binary_location = browser
    flags = [
        "headless",
        "no-first-run",
        "window-size=1400,1000",
        *(f"disable-{x}" for x in DISABLED_FEATURES),
    ]
    flags.append("host-resolver-rules=MAP * ~NOTFOUND")
    if os.geteuid() == 0:
        flags.append("no-sandbox")
    for flag in flags:
        settings.add_argument(f"--{flag}")
    settings.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(settings, webdriver.ChromeService(program)) as driver:
        yield driver
