"""ILQL on random walks, beside guidance 0 and beside cloning the best tenth of the walks."""

import tempfile
from pathlib import Path
from statistics import fmean

from afterword.demos import offline
from afterword.demos.random_walks import Graph
from benchmarks.common import record, recorded

QUIET = {"quiet": True, "trackers": "none", "report": False}


def compare(name, graph, walks, seed, steps=400):
    common, targets = QUIET | {"steps": steps}, {"target_alpha": 0.3} if steps < 400 else {}
    with tempfile.TemporaryDirectory() as scratch:
        ilql, cloned = Path(scratch, "ilql"), Path(scratch, "cloned")
        offline.train(graph, walks, ilql, seed, **offline.ILQL, **common, **targets)
        offline.train(graph, walks, cloned, seed, algorithm="sft", best_fraction=0.1, **common)
        result = {"graph": name, "steps": steps, "data": fmean(map(graph.optimality, walks))}
        result["cloning the best"] = offline.optimality(graph, cloned)
        result["cloning the best, greedy"] = offline.optimality(graph, cloned, temperature=0)
        for guidance in offline.GUIDANCES:
            result[f"guidance {guidance}"] = offline.optimality(graph, ilql, guidance=guidance)
    record("random_walks", result)


def hard_graphs():
    """Graphs vary from trivial to hopeless; take those whose walks average about 0.35."""
    for seed in range(1000, 2000):
        graph = Graph(seed)
        walks = graph.walks()
        if abs(fmean(map(graph.optimality, walks)) - 0.35) < 0.03:
            yield seed, graph, walks


if __name__ == "__main__":
    done = {(run["graph"], run["steps"]) for run in recorded("random_walks")}
    for index, (seed, graph, walks) in zip(range(3), hard_graphs(), strict=False):
        # Every piece of a shortest path is still there, inside longer walks. Trained for long, the
        # model tells them apart by their history and stops joining them, so train briefly too.
        detours = [walk for walk in walks if graph.optimality(walk) < 1]
        runs = [(str(seed), walks, 400), (f"{seed}, optimal walks removed", detours, 120)]
        runs += [(f"{seed}, optimal walks removed", detours, 400)] * (index == 0)
        for name, data, steps in runs:
            if (name, steps) not in done:
                compare(name, graph, data, index, steps)
