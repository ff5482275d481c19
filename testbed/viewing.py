"""A view that is served from a thread, and the browser that opens it."""

import shutil
import threading
from contextlib import contextmanager

from afterword.view.server import ViewServer

_NO_NETWORK = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@contextmanager
def served(*paths, **options):
    with ViewServer(paths, **options) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=_NO_NETWORK
        )
        yield browser
        browser.close()
