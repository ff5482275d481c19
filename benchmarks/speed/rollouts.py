"""Steps, mostly ones that only sample. They use the public interface alone, as any commit can."""

import runpy
import tempfile
import time
import zlib
from pathlib import Path

import tiny

import afterword
from benchmarks.speed import workloads


class Library:
    """Answers any action with a passage. A folder's `turns.py` may stand in for these two."""

    def reset(self):
        self.number = 0

    def step(self, action):
        self.number = zlib.crc32(action.encode(), self.number)
        return workloads.problem(self.number)[0]["content"], 0.0, False


class SlowLibrary(Library):
    def step(self, action):
        result = super().step(action)
        time.sleep(4 if self.number % 8 == 0 else 0.2)
        return result


def new_tokens(trajectories):
    """Count the tokens that were not drawn, once for each distinct prefix that they end."""
    tree, count = {}, 0
    for row in (row for trajectory in trajectories for row in trajectory.rows):
        node, drawn = tree, {len(row.prompt_ids) + offset for offset in row.action_offsets}
        for position, token in enumerate(row.prompt_ids + row.response_ids):
            count += token not in node and position not in drawn
            node = node.setdefault(token, {})
    return count


def sample(report, timed="time/sample", **settings):
    class Timer(afterword.Callback):
        def on_batch(self, run, trajectories):
            self.new = new_tokens(trajectories)
            self.digest = zlib.crc32(repr([x.rows for x in trajectories]).encode())

        def on_step(self, run, metrics):
            counts = {name: metrics.get(f"tokens/{name}") for name in ("sampled", "prefilled")}
            report(seconds=metrics[timed], new=self.new, digest=self.digest, **counts)

    quiet = {"quiet": True, "report": False, "trackers": "none", "checkpoint_every": 0}
    fixed = {"steps": 1000, "shuffle": False, "precision": "fp32", "device": "cpu"}
    with tempfile.TemporaryDirectory() as out:
        afterword.train(out=out, callbacks=[Timer()], **quiet | fixed | settings)


def tied(completions):
    """Leave nothing to train."""
    return [0.0] * len(completions)


def episodes(report, folder, env, **settings):
    kinds = runpy.run_path(str(Path(folder, "turns.py"))) if folder else globals()

    class Unrewarded(kinds[env]):
        def step(self, action):
            observation, _, done = super().step(action)
            return observation, 0.0, done

    task = workloads.load("math", folder) | {"prompts_per_step": 2, "max_new_tokens": 16}
    sample(report, **task | {"reward": None, "env": Unrewarded} | settings)


def workload(report, folder, name, **settings):
    sample(report, **workloads.load(name, folder) | {"reward": tied} | settings)


def whole_steps(report, folder, name, **settings):
    sample(report, "time/step", **workloads.load(name, folder), lr=1e-6, **settings)


def hybrid(report, kind):
    """32 different prompts, of different lengths."""
    prompts = [f"{n} " + "abc defgh"[n % 7 :] * (2 + n % 5) for n in range(32)]
    task = {"data": prompts, "prompts_per_step": 32, "group_size": 1, "algorithm": "reinforce_pp"}
    model, tokenizer = tiny.model(kind, **tiny.HYBRIDS[kind]), tiny.tokenizer()
    sample(report, model=model, tokenizer=tokenizer, reward=tied, max_new_tokens=32, **task)
