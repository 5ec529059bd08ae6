import pytest

from tests.view import chromium


@pytest.fixture(scope="package")
def tab():
    """One tab for all the tests, since starting a browser costs more than any of them."""
    pytest.importorskip("playwright.sync_api").expect.set_options(timeout=60_000)
    if not chromium.find():
        pytest.skip("Chromium is not on PATH")
    with chromium.launch() as browser:
        page = browser.new_page()
        page.add_init_script(chromium.HELD_TIMERS)
        yield page


@pytest.fixture
def page(request, tab):
    """The tab, as large as a desktop's unless the test asks for `every_window`."""
    width, height = chromium.WINDOWS[getattr(request, "param", "desktop")]
    tab.set_viewport_size({"width": width, "height": height})
    return tab
