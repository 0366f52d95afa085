"""ComfyUI's front end in headless Chromium."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

# The front end asks model hosts for the sizes of missing files; tests stay on loopback.
OFFLINE = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def front_end(server, settings=None):
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH"
    server.post("/settings", {"Comfy.TutorialCompleted": True} | (settings or {})).raise_for_status()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1600, "height": 900})
        page.set_default_timeout(120_000)
        page.route(lambda url: not url.startswith((server.url, "blob:", "data:")), lambda route: route.abort())
        page.goto(server.url)
        page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
        yield page
        browser.close()
