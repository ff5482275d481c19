"""How quick the view is on a run of a million samples, as Chromium shows it, and how large.

`python -m benchmarks.view.scale FOLDER` makes the run there, unless it has been made.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from logged_runs import LoggedRun
from viewing import chromium

from afterword.runs.folder import RunFolder, json_line

STEPS, DISTINCT_STEPS, SAMPLES_PER_STEP = 15_625, 125, 64
RESULTS = Path(__file__).parents[1] / "results" / "view.jsonl"
QUESTIONS = {
    "sort by reward": "sort=reward",
    "sort by a part": "sort=rewards/tidy&order=up",
    "filter and sort": "where=right=0,advantage>0&task=sums&sort=length",
    "search, no match": "search=the tide of the century",
    "search, all match": "search=a plan",
    "search and sort": "search=harbour&sort=advantage",
}


def make(folder):
    """Repeat some made-up steps under new numbers. A step has 60 metrics, as real ones do."""
    run = LoggedRun(folder, prompts=8, group_size=8, words=40, steps=STEPS).train(DISTINCT_STEPS)
    metrics = [
        x | {f"other/{n}": run.random.random() for n in range(45)}
        for x in run.folder.read("metrics")
    ]
    samples = (folder / "samples.jsonl").read_bytes().splitlines(keepends=True)
    rests = [line.partition(b",")[2] for line in samples]
    with (folder / "samples.jsonl").open("wb") as file:
        for step in range(STEPS):
            first, head = step % DISTINCT_STEPS * SAMPLES_PER_STEP, b'{"step": %d,' % (step + 1)
            file.write(head + head.join(rests[first : first + SAMPLES_PER_STEP]))
    lines = (metrics[step % DISTINCT_STEPS] | {"step": step + 1} for step in range(STEPS))
    (folder / "metrics.jsonl").write_text("".join(json_line(x) + "\n" for x in lines))


@contextmanager
def view(folder):
    """Start the command; yield its process and its URL."""
    command = [sys.executable, "-m", "afterword", "view", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.terminate()


def record(result):
    """As benchmarks.common does, which imports torch."""
    with RESULTS.open("a") as file:
        print(json_line(result), file=file)
    print(json_line(result))


def measure(folder, page):
    seconds = {}

    @contextmanager
    def timed(name, selector):
        began = time.monotonic()
        yield
        page.wait_for_selector(selector, timeout=300_000)
        seconds[name] = round(time.monotonic() - began, 2)

    def go(name, route):
        page.evaluate("document.querySelector('main').replaceChildren()")
        with timed(name, "main:not(:has(progress)) .results"):
            page.evaluate("route => { location.hash = route }", route)

    began = time.monotonic()
    with view(folder) as (process, url):
        seconds["start"] = round(time.monotonic() - began, 2)
        with timed("first screen", ".curve"):
            page.goto(url)
        go("a step, with no index", f"samples?step={STEPS // 2}")
        go("indexing", "samples")
        for name, question in QUESTIONS.items():
            go(name, f"samples?{question}")
        page.goto(f"{url}#overview")
        page.wait_for_selector(".curve")
        logs = {x: x.stat().st_size for x in folder.glob("*.jsonl")}
        newest = LoggedRun(folder / "newest", prompts=8, group_size=8)
        newest.folder, newest.step = RunFolder(folder), STEPS
        for step in range(STEPS + 1, STEPS + 4):
            with timed(f"step {step} appears", f"text=step {step} of"):
                newest.train(1)
        shutil.rmtree(newest.path)
        for log, size in logs.items():
            os.truncate(log, size)
        status = Path(f"/proc/{process.pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024
    sizes = {"log_mb": round(logs[folder / "samples.jsonl"] / 1e6), "peak_mb": round(peak / 1e6)}
    record({"samples": STEPS * SAMPLES_PER_STEP, **sizes, "seconds": seconds})


if __name__ == "__main__":
    path = Path(sys.argv[1])
    if not path.exists():
        make(path)
    with chromium() as browser:
        measure(path, browser.new_page())
