"""A report's page in headless Chromium."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def opened(browser, path, **options):
    """Fails if the page logs anything, raises, opens a dialog or asks for anything but itself."""
    options = {"viewport": {"width": 1360, "height": 900}, "offline": True} | options
    with browser.new_context(**options) as context:
        page, troubles, address = context.new_page(), [], path.resolve().as_uri()
        page.set_default_timeout(20_000)
        page.on("console", lambda message: troubles.append(message.text))
        page.on("pageerror", lambda error: troubles.append(error.stack))
        page.on("dialog", lambda dialog: troubles.append(dialog.message) or dialog.dismiss())
        page.on(
            "request", lambda own: own.url.partition("#")[0] == address or troubles.append(own.url)
        )
        page.goto(address)
        yield page
        assert not troubles


def visit_everything(page):
    """Selects each finding, measure and tensor. Gives the count of tensors."""
    return page.evaluate("""() => {
      const all = (selector) => [...document.querySelectorAll(selector)];
      all("[data-finding]").forEach((button) => button.click());
      for (const option of all("option")) {
        option.selected = true;
        option.parentElement.dispatchEvent(new Event("change"));
      }
      let seen = 0;
      all("#unfold")[0].click();
      for (let n = 0; n < all("[role=treeitem]").length; n += 1) {
        all("[role=treeitem]")[n].click();
        all("#unfold")[0].click();
        for (let m = 0; m < all(".tensors button").length; m += 1, seen += 1) {
          all(".tensors button")[m].click();
          const text = all("#explorer")[0].innerText.replace(/NaN or infinity/g, "");
          if (/undefined|NaN|null|\\[object/.test(text)) throw Error(text);
        }
      }
      return seen;
    }""")
