"""How much an open page slows training. Run it as `python -m benchmarks.view.watching`.

One run of the reviews task, with a cheap reward so that steps are short, is watched during every
other block of steps. Training has every core, and shares them with the server and with Chromium.
"""

import tempfile
import threading
import time
from pathlib import Path
from statistics import fmean, stdev

import psutil
import tiny
from viewing import chromium

import afterword
from benchmarks.common import REVIEWS
from benchmarks.view.scale import record, view

HIDE = "value => { Object.defineProperty(document, 'hidden', {value, configurable: true}) }"
BLOCK = 3  # steps; the first of each is not counted, since it finishes the last block's drawing
BLOCKS = 61  # the first warms up


class Switch(afterword.Callback):
    """Hide the page or show it, as a user does who changes tabs. A hidden page asks for nothing."""

    def __init__(self):
        self.is_watched, self.seconds = False, {False: [], True: []}

    def on_step(self, run, metrics):
        block, place = divmod(run.step - 1, BLOCK)
        if block and place:
            self.seconds[self.is_watched].append(metrics["time/step"])
        self.is_watched = run.step // BLOCK % 2 == 1


def cpu_seconds(processes):
    return sum(sum(x.cpu_times()[:2]) for x in processes if x.is_running())


def main():
    switch = Switch()
    settings = REVIEWS | {"reward": tiny.noise, "steps": BLOCK * BLOCKS}
    settings = {k: x for k, x in settings.items() if not k.startswith("eval_")}
    with (
        tempfile.TemporaryDirectory() as folder,
        view(folder) as (server, url),
        chromium() as browser,
    ):
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.goto(url)
        others = {"out": Path(folder, "run"), "quiet": True, "report": False, "callbacks": [switch]}
        training = threading.Thread(target=afterword.train, kwargs=settings | others)
        training.start()
        watched_seconds, used = 0.0, {"server": 0.0, "browser": 0.0}
        parts = {
            "server": [psutil.Process(server.pid)],
            "browser": [x for x in psutil.Process().children(True) if "chrom" in x.name()],
        }
        while training.is_alive():
            was_watched = switch.is_watched
            page.evaluate(HIDE, not was_watched)
            began, before = time.monotonic(), {k: cpu_seconds(x) for k, x in parts.items()}
            while training.is_alive() and switch.is_watched == was_watched:
                time.sleep(0.05)
            if was_watched:
                watched_seconds += time.monotonic() - began
                used = {k: used[k] + cpu_seconds(x) - before[k] for k, x in parts.items()}
    alone, watched = switch.seconds[False], switch.seconds[True]
    error = (stdev(alone) ** 2 / len(alone) + stdev(watched) ** 2 / len(watched)) ** 0.5
    result = {
        "step_seconds": fmean(alone),
        "slowdown": fmean(watched) / fmean(alone) - 1,
        "standard_error": error / fmean(alone),
        **{f"{k}_share_of_a_core": x / watched_seconds for k, x in used.items()},
    }
    record({k: round(x, 4) for k, x in result.items()} | {"steps": len(alone) + len(watched)})


if __name__ == "__main__":
    main()
