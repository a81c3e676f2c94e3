"""The chat page. The browser's tests need Chromium and its driver. JAXSPEC_SCREENSHOTS names a folder for pictures."""

import os
import shutil
from html.parser import HTMLParser

import pytest

from tests.support.scripted_server import chunk, last_chunk
from tests.support.servers import serving
from tests.support.vision import picture, url_of

HOSTILE = """<script>document.title = 'taken'</script><img src=/seen onerror="document.title = 'taken'">

![a cat](/seen) [here](javascript:alert(1)) **bold**

| a | b |
|---|--:|
| 1 | 2 |

```"><img/src=/seen>
</code><b>
```
```html
<img src="/seen">
```"""


def test_markdown_holds_nothing_that_runs_or_loads(scripted):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.feed(html := scripted.post("/page/render", {"text": HOSTILE})[1]["html"])
    allowed = "p a href strong table thead tbody tr th td pre code span class"
    assert set(tags) == set(allowed.split()) and 'href="java' not in html


def test_the_page_needs_no_key_and_names_no_other_site(server):
    for path in ("/", "/page/app.js", "/page/api.js", "/page/messages.js", "/page/store.js", "/page/style.css"):
        status, headers, text = server.fetch(path, Authorization="")
        assert status == 200 and "default-src 'none'" in headers["Content-Security-Policy"] and "://" not in text
    assert (
        server.fetch("/page/__init__.py")[0] == 404 and server.fetch("/page/render", b"{}", Authorization="")[0] == 401
    )


class Page:
    def __init__(self, driver):
        self.driver = driver

    def all(self, selector):
        return [each for each in self.driver.find_elements("css selector", selector) if each.is_displayed()]

    def wait(self, selector, text=""):
        from selenium.common import StaleElementReferenceException
        from selenium.webdriver.support.wait import WebDriverWait

        waiting = WebDriverWait(self.driver, 40, 0.05, [StaleElementReferenceException])
        return waiting.until(lambda _: [each for each in self.all(selector) if text in each.text], selector)[-1]

    def type(self, *keys):
        self.driver.switch_to.active_element.send_keys(*keys)

    def picture(self, name):
        if folder := os.environ.get("JAXSPEC_SCREENSHOTS"):
            self.driver.save_screenshot(f"{folder}/{name}.png")


@pytest.fixture
def page():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--no-sandbox", "--no-proxy-server", "--window-size=1100,860"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver") or "chromedriver")) as driver:
        yield Page(driver)


@pytest.mark.oracle
def test_an_answer_full_of_html(page, scripted):
    scripted.engine.script = [chunk(reasoning="<i>Hm.</i>"), chunk(HOSTILE), last_chunk(HOSTILE)]
    page.driver.get(scripted.url)
    page.wait("#model", "scripted")
    page.type("<u>Hi</u>\n")
    page.wait(".markdown table")
    page.picture("html")
    assert page.driver.title == "jaxspec" and not page.all("article :is(img, script, u, i, b)")
    assert page.wait(".user .plain").text == "<u>Hi</u>" and not page.driver.get_log("browser")


@pytest.mark.oracle
def test_a_day_in_the_browser(page):
    from selenium.webdriver import ActionChains, Keys
    from selenium.webdriver.support.select import Select

    small, seeing = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
    with serving(small, "-m", seeing, "--api-key", "secret", "--quantize", "q8_0", "--temp", 0, "-n", 900) as server:
        page.driver.get(server.url)
        page.wait("#key")
        page.type("secret\n")
        page.wait("#model", small)
        page.picture("welcome")
        page.type("Write a Python function that adds two numbers.\n")
        page.wait(".figures", "a round")
        page.wait("pre code span")
        page.picture("chat")
        page.wait("button", "Compare").click()
        page.wait(".comparison", "The same text")
        page.wait("#show-drafts").click()
        ActionChains(page.driver).move_to_element(page.wait(".missed")).perform()
        page.picture("drafts")
        text = page.wait(".rounds:has(.accepted)").text
        page.driver.refresh()
        assert page.wait(".rounds").text == text

        page.driver.execute_script("document.querySelector('.user').scrollIntoView()")
        page.wait("button", "Edit").click()
        page.type(Keys.CONTROL, "a", Keys.NULL, "Write a very long story about a ferry.")
        page.wait("button", "Send again").click()
        page.wait(".rounds", " the ")
        page.wait("#stop").click()
        page.wait(".figures", "Stopped")
        server.wait_for("jaxspec_slots_busy", 0)
        page.picture("stopped")
        page.wait("button", "Regenerate").click()
        page.wait(".rounds", " the ")
        page.type(Keys.ESCAPE)
        page.wait(".figures", "Stopped")

        page.wait("#new-chat").click()
        page.wait("#welcome")
        Select(page.wait("#model")).select_by_value(seeing)
        paste = """const data = new DataTransfer(), bytes = Uint8Array.from(atob(arguments[0]), (c) => c.charCodeAt(0));
            data.items.add(new File([bytes], "a.png", {type: "image/png"}));
            document.getElementById("input").dispatchEvent(new ClipboardEvent("paste", {clipboardData: data}));"""
        page.driver.execute_script(paste, url_of(picture(800, 200)).partition(",")[2])
        page.wait("#attached img")
        page.wait("#input").send_keys("What word is repeated in the image?\n")
        page.wait(".figures", "a round")
        assert (
            page.wait(".author").text == seeing
            and "nvoice" in page.wait(".rounds").text
            and len(page.all("#chats li")) == 2
        )
        page.driver.execute_cdp_cmd(
            "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
        )
        phone = {"width": 390, "height": 760, "deviceScaleFactor": 1, "mobile": True}
        page.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        page.picture("phone")
        assert page.driver.execute_script("return document.documentElement.scrollWidth") == 390
        page.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})

        page.wait("#new-chat").click()
        page.wait("#welcome")
        Select(page.wait("#model")).select_by_value(small)
        page.wait("#input").send_keys("Write a very long story about a ferry.\n")
        page.wait(".rounds", " the ")
        server.process.kill()
        page.wait(".problem", "cannot be reached")
        page.picture("gone")
        assert " the " in page.wait(".rounds").text
