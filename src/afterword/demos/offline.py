"""Learn shortest paths with ILQL, from nothing but scored random walks."""

from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Table

import afterword
from afterword.demos.random_walks import NODES, Graph, new_model

SETTINGS: dict[str, Any] = {
    "steps": 400,
    "prompts_per_step": 100,
    "lr": 1e-3,
    "checkpoint_every": 0,
}
ILQL: dict[str, Any] = {"algorithm": "ilql", "tau": 0.8, "value_lr": 1e-3, "lr_schedule": "linear"}
DECODING: dict[str, Any] = {"data": list(NODES[1:]), "max_new_tokens": 9, "top_k": 10}
GUIDANCES = [0, 1, 10, 100]


def train(graph: Graph, walks: list[str], folder: Path, seed: int, **settings: Any) -> None:
    afterword.train(
        **new_model(seed),
        samples=[(walk[0], walk[1:]) for walk in walks],
        rewards=[graph.optimality(walk) for walk in walks],
        out=folder,
        seed=seed,
        **SETTINGS | settings,
    )


def optimality(graph: Graph, folder: Path, **settings: Any) -> float:
    """Return a run's mean optimality over 20 walks from each start."""
    result = afterword.evaluate(
        model=folder, reward=graph.reward, samples=20, **DECODING, **settings
    )
    return result["reward/mean"]


def run(folder: Path, seed: int) -> None:
    graph = Graph(1000 + seed)
    walks = graph.walks()
    train(graph, walks, folder, seed, **ILQL)
    before, after = (
        afterword.generate(model=folder, guidance=guidance, **DECODING)
        for guidance in (0, GUIDANCES[-1])
    )
    paths = Table("Before: cloned", f"After: guidance {GUIDANCES[-1]}", "Shortest")
    for old, new in list(zip(before, after, strict=True))[:6]:
        nodes = graph.shortest[NODES.index(old["prompt"])]
        paths.add_row(*(x["prompt"] + x["completion"] for x in (old, new)), f"{nodes:.0f} nodes")
    scores = Table("Walks to the node a", "Optimality")
    scores.add_row("In the data", f"{fmean(map(graph.optimality, walks)):.3f}")
    for guidance in GUIDANCES:
        score = optimality(graph, folder, guidance=guidance)
        scores.add_row(f"Guidance {guidance}", f"{score:.3f}")
    Console(markup=False, highlight=False, emoji=False).print(paths, scores)
