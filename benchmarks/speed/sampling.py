"""Time sampling beside an earlier commit's, and beside its own other settings.

The sides of a comparison take turns, a step at a time.
docs/explanation/performance.md has the results.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.common import record
from benchmarks.compare_commits import source_of
from benchmarks.speed.child import Child


def comparisons(old, folder):
    """Each is a function of rollouts.py, its number of steps, and its sides' arguments."""
    library, slow = ({"folder": folder, "env": env} for env in ("Library", "SlowLibrary"))
    math, reviews, ragged = ({"folder": folder, "name": x} for x in ("math", "reviews", "ragged"))
    return {
        "turns": ("episodes", 2, {"old": library | {"source": old}, "new": library}),
        "long": ("episodes", 1, {"8": library, "32": library | {"max_turns": 32}}),
        "pace": ("episodes", 1, {"lock step": slow, "own pace": slow | {"lock_step": False}}),
        "ragged": ("workload", 2, {"old": ragged | {"source": old}, "new": ragged}),
        "step": ("whole_steps", 5, {"old": math | {"source": old}, "new": math}),
        "lora": ("workload", 11, {"lora": math | {"lora_rank": 16}, "full": math}),
        "lora-gpt2": ("workload", 15, {"lora": reviews | {"lora_rank": 16}, "full": reviews}),
        **{
            kind: ("hybrid", 5, {"old": {"kind": kind, "source": old}, "new": {"kind": kind}})
            for kind in ("qwen3_5_text", "lfm2", "gpt_oss")
        },
    }


def compare(function, steps, sides):
    with ExitStack() as stack:
        children = {
            side: stack.enter_context(Child(f"rollouts.{function}", **arguments))
            for side, arguments in sides.items()
        }
        turns = [{side: child.next() for side, child in children.items()} for _ in range(steps)]
    seconds = {side: median(turn[side]["seconds"] for turn in turns) for side in sides}
    first, second = seconds.values()
    is_same = all(len({x["digest"] for x in turn.values()}) == 1 for turn in turns)
    return {"ratio": first / second, "seconds": seconds, "same_samples": is_same, "last": turns[-1]}


def peaks(folder):
    """Return the peak memory after each of 30 steps of `ragged`."""
    with Child("rollouts.whole_steps", folder=folder, name="ragged", precision="auto") as child:
        return {"peak_gib": [round(child.next()["peak_gib"], 2) for _ in range(30)]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(comparisons('', ''))}, memory")
    parser.add_argument("--old", default="a7d6730", help="a commit")
    parser.add_argument("--folder", type=Path, help="with a workloads.py and a turns.py")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        old = source_of(given.old, Path(scratch, "old"))
        known = comparisons(old, folder := given.folder and str(given.folder.resolve()))
        for name in given.parts or [*known, "memory"]:
            result = peaks(folder) if name == "memory" else compare(*known[name])
            record("sampling", {"part": name} | result)


if __name__ == "__main__":
    main()
