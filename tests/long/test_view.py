"""The view and the report in Chromium: each job, wide and narrow, by pointer and by keyboard."""

import json
import random
import re
import shutil
import threading
from contextlib import contextmanager

import pytest
import tiny
from logged_runs import HOSTILE, GamedRun, LoggedRun
from playwright.sync_api import expect
from viewing import chromium, served

import afterword
from afterword.demos import circles

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
expect.set_options(timeout=20_000)
SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser):
    opened, problems = browser.new_page(viewport={"width": 1400, "height": 900}), []
    opened.on("pageerror", lambda error: problems.append(error))
    opened.on("console", lambda x: "Content Security" in x.text and problems.append(x.text))
    yield opened
    opened.close()
    assert not problems


@contextmanager
def logging_meanwhile(run):
    """Add a step every half second."""
    done = threading.Event()

    def train():
        while not done.wait(0.5):
            run.train(1)

    thread = threading.Thread(target=train)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def heading(page, text):
    expect(page.locator("main h1").first).to_contain_text(text)
    assert fits(page)


def column(page, label):
    cells = page.locator(f"td[data-label={label}]").all_text_contents()
    return [float(cell.replace("\u2212", "-")) for cell in cells]


def with_keys(page, name):
    """Reach a link or a control with Tab alone."""
    focused = "(x => x.name || x.dataset.key || x.textContent)(document.activeElement)"
    for _ in range(120):
        page.keyboard.press("Tab")
        if page.evaluate(focused).startswith(name):
            return
    raise AssertionError(f"Tab does not reach {name}")


@pytest.mark.parametrize("width", [400, 1400])
def test_each_job_while_a_run_grows(page, tmp_path, width):
    page.set_viewport_size({"width": width, "height": 900})
    gamed = GamedRun(tmp_path / "gamed", lr=0.1).train(20, eval_every=10)
    LoggedRun(tmp_path / "honest", seed=1, lr=0.01).train(20, eval_every=10)
    logged = tiny.lines(gamed.path / "samples.jsonl")
    with served(tmp_path) as server, logging_meanwhile(gamed):
        page.goto(server.url)
        expect(page.locator(".claim")).to_have_text(
            ["It is going wrong on sums, tides.", "It is learning 2 of its 2 tasks."]
        )
        page.locator(".chip", has_text="honest").click()
        expect(page.locator("figure", has_text="Reward, by task").locator(".legend")).to_have_text(
            "sumstides"
        )
        assert fits(page)

        curve = page.locator("svg[data-key=Reward]")
        curve.click(position={"x": 5, "y": 50})
        expect(page.locator(".results [role=status]")).to_have_text("16 samples at step 1")
        page.get_by_label("Sort by").select_option("reward")
        expect(page.locator("th[aria-sort]")).to_contain_text("Reward")
        rewards = sorted((x["reward"] for x in logged[:16]), reverse=True)
        assert column(page, "Reward") == pytest.approx(rewards, rel=0.005) and fits(page)

        page.get_by_role("link", name="All steps").click()
        expect(page.get_by_role("link", name="All steps")).to_have_count(0)
        page.locator("[name=task]").select_option("tides")
        page.locator("[name=ending]").select_option("eos")
        page.get_by_label("Search").fill("HARBOUR")
        page.get_by_label("Filter").fill("right = 0, step <= 20, length > 9")
        page.keyboard.press("Enter")
        count = sum(
            (x["task"], x["finish"], x["rewards"]["right"]) == ("tides", "eos", 0)
            and "harbour" in x["completion"]
            and x["tokens"] > 9
            for x in logged
        )
        expect(page.locator(".results [role=status] b")).to_have_text(f"{count} samples")
        page.reload()  # the URL keeps the view
        expect(page.locator("tbody tr")).to_have_count(count)
        expect(page.locator("mark").first).to_have_text("harbour")

        page.locator("tbody a").first.click()
        heading(page, "Episode")
        expect(page.locator(".role")).to_have_text(["User", "Model", "Call", "Result", "Model"])
        expect(page.locator(".thinking")).to_have_text("a plan")
        for text in ('tide {"port": "Hull"}', "7 metres", "off by one", "ledger-"):
            expect(page.locator("main")).to_contain_text(text)

        page.get_by_role("link", name="Its group").click()
        heading(page, "Group")
        step, group = (int(re.search(rf"{x}=(\d+)", page.url)[1]) for x in ("step", "group"))
        members = [x for x in logged if (x["step"], x["group"]) == (step, group)]
        shown = page.locator(".member .scores b span").all_text_contents()
        expected = sorted((x["advantage"] for x in members), reverse=True)
        assert [float(x.replace("\u2212", "-")) for x in shown] == pytest.approx(
            expected, rel=0.005
        )

        page.get_by_role("link", name="This prompt over time").click()
        heading(page, "One prompt")
        steps = sorted({x["step"] for x in logged if x["row"] == members[0]["row"]})
        assert page.locator(".visit h3").all_text_contents()[: len(steps)] == [
            f"Step {x}" for x in steps
        ]

        page.get_by_role("link", name="Overview").click()
        page.get_by_role("link", name="disagree most").first.click()
        expect(page.locator(".results [role=status]")).to_have_text("20 samples of 40 at step 20")
        assert column(page, "Check")[:5] == [0] * 5 and min(column(page, "Reward")[:5]) > 1

        page.goto(f"{server.url}#compare")
        expect(page.locator(".settings tr")).to_have_text(["gamedhonest", "lr0.10.01"])
        expect(page.locator("figure").first.locator(".curve")).to_have_count(2)
        wins = page.locator("section", has_text="honest is better on")
        expect(wins.locator(".pair").first.locator(".hint")).to_have_text(
            ["mean check 0", "mean check 1"]
        )
        assert fits(page)


@pytest.mark.parametrize("width", [400, 1400])
def test_with_a_keyboard_alone(page, tmp_path, width):
    page.set_viewport_size({"width": width, "height": 900})
    run = LoggedRun(tmp_path / "a").train(6, eval_every=3)
    LoggedRun(tmp_path / "b", seed=1).train(6, eval_every=3)
    with served(tmp_path) as server:
        page.goto(server.url)
        heading(page, "step 6")
        with_keys(page, "Reward")
        for key in ("Home", "ArrowRight", "ArrowRight"):
            page.keyboard.press(key)
        run.train(1)
        heading(page, "step 7")  # and the focus and the chosen step outlive the new drawing
        page.keyboard.press("Enter")
        expect(page.locator(".results [role=status]")).to_have_text("16 samples at step 3")
        page.keyboard.type("/twice 9")
        page.evaluate("document.querySelector('.results').classList.add('old')")
        run.train(1)
        expect(page.locator(".old")).to_have_count(0)  # it is drawn again in the middle of typing
        page.keyboard.type("?\n")
        expect(page.locator(".results [role=status]")).to_have_text("4 samples of 16 at step 3")
        expect(page.get_by_label("Search")).to_have_value("twice 9?")
        jobs = {"Group": "Group 2", "Open the episode": "Episode", "This prompt": "One prompt"}
        for name, title in jobs.items():
            with_keys(page, name)
            page.keyboard.press("Enter")
            heading(page, title)
        page.reload()
        heading(page, "One prompt")
        with_keys(page, "Compare")
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text("is better on")


def test_it_follows_real_training(page, tmp_path):
    class Look(afterword.Callback):
        def on_step(self, run, metrics):
            assert looked.acquire(timeout=60)

    looked = threading.Semaphore(0)
    rows = [{"prompt": prompt, "source": f"shelf {n}"} for n, prompt in enumerate(tiny.PROMPTS)]
    settings = {"data": rows, "steps": 2, "callbacks": [Look()]}
    training = threading.Thread(target=tiny.train, args=[tmp_path / "run"], kwargs=settings)
    with served(tmp_path) as server:
        page.goto(f"{server.url}#samples")
        expect(page.locator("main")).to_contain_text("There is no run in")
        training.start()
        try:
            for count in (12, 24):
                expect(page.locator(".results [role=status]")).to_have_text(f"{count} samples")
                looked.release()
        finally:
            looked.release(2)
            training.join()
        page.get_by_role("link", name="Group").first.click()
        expect(page.locator("main")).to_contain_text("The update pushed towards")
        expect(page.locator("dd")).to_contain_text("shelf")


def test_a_run_that_is_half_written_resumed_and_deleted(page, tmp_path):
    run = LoggedRun(tmp_path / "a").train(8)
    for name in ("metrics", "samples"):
        with (run.path / f"{name}.jsonl").open("a") as file:
            file.write('{"step": 9, "rew')
    with served(run.path, key="sésame") as server:
        page.goto(server.url)
        page.get_by_label("needs its key").fill("sésame")
        page.keyboard.press("Enter")
        heading(page, "step 8 of")
        expect(page.locator(".notice")).to_have_count(0)
        run.resume_from(2)
        heading(page, "step 2 of")
        page.goto(f"{server.url}#group?run=a&step=3&group=0")
        expect(page.locator("main")).to_contain_text("may have been resumed")
        run.train(1)
        heading(page, "Group 1")
        shutil.rmtree(run.path)
        expect(page.locator("main")).to_contain_text("There is no run in")
    expect(page.locator(".connection")).to_have_text("offline")


def test_a_list_that_is_being_read_stands_still(page, tmp_path):
    run = LoggedRun(tmp_path / "a").train(2)
    with served(run.path) as server:
        page.goto(f"{server.url}#samples")
        page.locator("tbody a").first.hover()
        run.train(1)
        expect(page.get_by_role("button", name="Show new samples")).to_be_visible()
        assert max(column(page, "Step")) == 2
        page.get_by_role("button", name="Show new samples").click()
        expect(page.locator("td[data-label=Step]").first).to_have_text("3")


def test_text_stays_text_and_the_report_works_offline(page, cli, tmp_path):
    run = GamedRun(tmp_path / "<b>run", model=HOSTILE).train(20, eval_every=10)
    hostile = {"prompt": HOSTILE, "completion": f"<think>a plan</think>{HOSTILE}", "messages": []}
    hostile |= {"task": HOSTILE, "notes": {HOSTILE: HOSTILE}, "columns": {HOSTILE: HOSTILE}}
    lines = [json.dumps(x | hostile) + "\n" for x in tiny.lines(run.path / "samples.jsonl")]
    (run.path / "samples.jsonl").write_text("".join(lines))
    other = LoggedRun(tmp_path / "other").train(10, eval_every=10)
    assert cli("doctor", run.path, other.path)[0] == 0
    report, requests = (tmp_path / "comparison.html").as_uri(), []
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size({"width": 400, "height": 900})
    with served(tmp_path) as server:
        for url, sample in ((report, "a.sample"), (server.url, "tbody a")):
            page.goto(url)
            heading(page, "<b>run")
            assert "Reward: right" in page.locator(".title").all_text_contents()
            page.get_by_role("link", name="Compare").click()
            expect(page.locator("main")).to_contain_text("other is better on")
            page.get_by_role("link", name="Samples", exact=True).click()
            expect(page.locator(sample).first).to_contain_text("onerror")
            assert fits(page)
            page.locator(sample).first.click()
            heading(page, "Episode")
            expect(page.locator(".thinking")).to_have_text("a plan")
            expect(page.locator("dd").first).to_have_text(SHOWN)
            expect(page.locator(".assistant")).to_contain_text(SHOWN)
            assert page.locator("img").count() == 0
            assert url != report or requests == [report]


def test_the_view_and_the_report_show_a_rows_picture(page, train, vision_model):
    run = train(
        model=vision_model(), data=circles.rows(random.Random(0), 1), chat=True, report=True
    )
    page.set_viewport_size({"width": 400, "height": 900})
    with served(run.folder) as server:
        report = (run.folder / "report.html").as_uri()
        for url, sample in ((report, "a.sample"), (server.url, "tbody a")):
            page.goto(f"{url}#samples")
            page.locator(sample).first.click()
            expect(page.locator("img.picture")).to_have_js_property("naturalWidth", 384)
            heading(page, "Episode")
