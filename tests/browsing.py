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
        page.on("request", lambda own: own.url == address or troubles.append(own.url))
        page.goto(address)
        yield page
        assert not troubles
