"""The random-walks task (arXiv 2106.01345): find short paths, from logs of aimless ones.

Nodes are letters, and the goal is `a`. A walk is its start, as the prompt, and then its moves.
"""

from itertools import pairwise
from string import ascii_lowercase
from typing import Any

import numpy as np
import transformers
from scipy.sparse.csgraph import shortest_path
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

NODES = ascii_lowercase[:21]
LONGEST = 10  # nodes; reaching the goal on the last of them scores as failing does


class Graph:
    """A random directed graph in which every node can reach the goal."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.RandomState(seed)
        while True:
            edges = self.random.rand(len(NODES), len(NODES)) > 0.9
            np.fill_diagonal(edges, False)
            if not edges.any(1).all():
                continue
            edges[0] = np.arange(len(NODES)) == 0
            self.edges, self.shortest = edges, shortest_path(edges)[:, 0] + 1
            if self.shortest.max() < LONGEST:  # or some start's optimality would be 0 / 0
                return

    def walks(self, count: int = 1000) -> list[str]:
        return [self._walk() for _ in range(count)]

    def optimality(self, walk: str) -> float:
        """Score a walk: 1 for a shortest path; 0 after an illegal move, or short of the goal."""
        nodes = [NODES.find(letter) for letter in walk[:LONGEST]]
        for length, (here, there) in enumerate(pairwise(nodes), 2):
            if there < 0 or not self.edges[here, there]:
                break
            if there == 0:
                return float((LONGEST - length) / (LONGEST - self.shortest[nodes[0]]))
        return 0.0

    def reward(self, prompts: list[str], completions: list[str]) -> list[float]:
        return [self.optimality(p + c) for p, c in zip(prompts, completions, strict=True)]

    def _walk(self) -> str:
        while (node := self.random.randint(len(NODES))) == 0:
            pass
        nodes = [node]
        while nodes[-1] != 0 and len(nodes) < LONGEST:
            nodes.append(self.random.choice(np.nonzero(self.edges[nodes[-1]])[0]))
        return "".join(NODES[node] for node in nodes)


def new_model(seed: int) -> dict[str, Any]:
    """Build an untrained GPT-2 of 1.5M weights, and a tokenizer with one token for each node."""
    vocabulary = {token: index for index, token in enumerate([*NODES, "<bos>", "<eos>"])}
    core = Tokenizer(models.WordLevel(vocabulary))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>"
    )
    config = transformers.GPT2Config(
        n_layer=6,
        n_embd=144,
        n_head=12,
        n_positions=16,
        vocab_size=len(vocabulary),
        bos_token_id=vocabulary["<bos>"],
        eos_token_id=vocabulary["<eos>"],
    )
    transformers.set_seed(seed)
    return {"model": transformers.GPT2LMHeadModel(config), "tokenizer": tokenizer}
