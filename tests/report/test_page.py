import shutil
from pathlib import Path

import pytest
from mlperf_support import write_result
from support import train, write_corpus

from slicewise import analyze

pytestmark = pytest.mark.slow
NAME = "<script>alert(1)</script>"
LINK = '<a href="x"><b>%{y}'  # Plotly's own markup


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        nowhere = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=chromium, args=nowhere)


def open_page(browser, file, scheme="light"):
    page, faults = browser.new_page(offline=True, color_scheme=scheme), []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith("http") and faults.append(request))
    page.goto(Path(file).resolve().as_uri())
    drawn = {
        figure.locator("figcaption").inner_text(): figure.locator(".trace .point").count()
        for figure in page.locator("figure").all()
    }
    return page, drawn, faults


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_draws_its_charts_offline_and_shows_names_as_text(browser, scheme):
    write_result(LINK, [60, 61, 62], chips=8)
    write_result("large", [40, 41, 42], chips=16, batch=64)
    Path("mine.csv").write_text(
        f"name,benchmark,accelerator,chips,minutes_to_train\n{NAME},llama31_8b,v6e,8,90"
    )
    analyze(["v9.0", "mine.csv"], html="page.html")
    page, drawn, faults = open_page(browser, "page.html", scheme)
    assert drawn == {
        "Throughput against chips": 2,
        "Convergence scaling": 2,
        "Cost against time": 3,
        **{f"Loss against {axis}": 8 for axis in ("tokens", "time", "dollars")},
    }
    assert {NAME, LINK} <= set(page.locator("td").all_inner_texts())
    assert LINK in page.locator(".legendtext").all_text_contents()
    cost = page.locator("figure", has_text="Cost against time")
    cost.locator(".trace .point").last.hover(force=True)
    assert cost.locator(".hovertext").text_content() == f"{NAME}8 chips: 90.0 minutes, $32.40"
    ink = page.locator(".xtick text").first.evaluate("tick => getComputedStyle(tick).fill")
    assert ink == page.evaluate("getComputedStyle(document.body).color")
    assert (int(ink[4:].split(",")[0]) > 128) == (scheme == "dark")
    assert not faults


def test_every_run_writes_a_report(browser):
    train(f"data.train={write_corpus()}", "run.steps=6", "eval.every=2", "run.dir=run")
    _, drawn, faults = open_page(browser, "run/report.html")
    assert drawn["Loss against tokens"] == drawn["Loss against time"] == 3
    assert drawn["Where the wall time went"] >= 3
    assert not faults
