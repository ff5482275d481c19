"""ILQL on random walks, beside guidance 0 and beside cloning the best tenth of the walks."""

import tempfile
from pathlib import Path
from statistics import fmean

from common import record

from afterword.demos import offline
from afterword.demos.random_walks import Graph

QUIET = {"quiet": True, "trackers": "none"}


def compare(name, graph, walks, seed):
    with tempfile.TemporaryDirectory() as scratch:
        ilql, cloned = Path(scratch, "ilql"), Path(scratch, "cloned")
        offline.train(graph, walks, ilql, seed, **offline.ILQL, **QUIET)
        offline.train(graph, walks, cloned, seed, algorithm="sft", best_fraction=0.1, **QUIET)
        result = {"graph": name, "data": fmean(map(graph.optimality, walks))}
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
    for index, (seed, graph, walks) in zip(range(3), hard_graphs(), strict=False):
        compare(str(seed), graph, walks, index)
        if index == 0:
            # Every piece of a shortest path is still there, inside longer walks.
            detours = [walk for walk in walks if graph.optimality(walk) < 1]
            compare(f"{seed}, optimal walks removed", graph, detours, index)
