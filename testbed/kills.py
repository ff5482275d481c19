"""Train with two processes and two stand-in servers, and kill any of the four at random."""

import os
import random
import time
from collections import Counter
from pathlib import Path

import servers
import tiny
import torch
from forks import FORKS
from stand_in import StandIn, free_port

import afterword

PROMPTS = [a + b for a in "abc" for b in "defg"]
PER_STEP, GROUP, EPOCH = 4, 4, 3  # EPOCH is in steps


class Progress(afterword.Callback):
    """Tells the killer the step, and holds the last one back until it is done."""

    def __init__(self, step, is_over):
        self.step, self.is_over = step, is_over

    def on_batch(self, run, trajectories):
        self.step.value = run.step
        while run.step == run.settings["steps"] and not self.is_over.value:
            time.sleep(0.05)


def serve(model, port):
    torch.set_num_threads(1)
    StandIn(model, servers.FLAGS, port).start().thread.join()


def train(rank, port, out, settings):
    torch.set_num_threads(1)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": port}
    os.environ |= {name: str(x) for name, x in place.items()} | {"MASTER_ADDR": "127.0.0.1"}
    tiny.train(out, resume=True, **settings)


def start(target, *arguments):
    (process := FORKS.Process(target=target, args=arguments, daemon=True)).start()
    return process


def run(folder, kills, epochs, seed=0, **settings):
    """Train to the end in `folder`/run, through `kills` SIGKILLs. Returns the victims' kinds."""
    rng, model, ports = random.Random(seed), servers.saved(folder / "model"), [0, 0]
    while len(set(ports)) < 2:
        ports = [free_port(), free_port()]
    step, is_over = FORKS.RawValue("i", 0), FORKS.RawValue("b", False)  # a kill could hold a lock
    settings |= {
        "model": model,
        "data": PROMPTS,
        "steps": epochs * EPOCH,
        "prompts_per_step": PER_STEP,
        "group_size": GROUP,
        "checkpoint_every": 2,
        "server": [f"http://127.0.0.1:{port}" for port in ports],
        "callbacks": [Progress(step, is_over)],
    }

    def launch():
        step.value, port = 0, free_port()
        return [start(train, rank, port, folder / "run", settings) for rank in range(2)]

    def wait_for_step(wanted):
        def has_reached():
            assert all(x.is_alive() for x in trainers), "a trainer has ended by itself"
            return step.value >= wanted

        servers.until(has_reached, 600)

    samplers, trainers, victims = [start(serve, model, port) for port in ports], launch(), []
    kinds = rng.sample(["trainer", "server"] * (kills // 2), kills)
    try:
        for number, kind in enumerate(kinds):
            wait_for_step(1 + number * (settings["steps"] - 4) // kills)
            time.sleep(rng.uniform(0, 0.5))
            victim = (trainers if kind == "trainer" else samplers)[which := rng.randrange(2)]
            assert victim.is_alive()
            victim.kill()
            victim.join()
            victims.append(f"{kind} {which}")
            if kind == "server":
                time.sleep(rng.uniform(0, 1))
                samplers[which] = start(serve, model, ports[which])
            else:  # as torchrun does
                trainers[1 - which].terminate()
                trainers[1 - which].join(30)
                trainers[1 - which].kill()
                trainers = launch()
        is_over.value = True
        for trainer in trainers:
            trainer.join(600)
        assert [x.exitcode for x in trainers] == [0, 0]
    finally:
        for process in samplers + trainers:
            process.kill()
    return victims


def check_each_prompt_once_an_epoch(out: Path, epochs):
    """A resume cuts the logs back to its checkpoint, so they list what the weights came from."""
    metrics, samples = (tiny.lines(out / f"{name}.jsonl") for name in ("metrics", "samples"))
    assert [(x["step"], x["updates"]) for x in metrics] == [
        (n + 1, 1) for n in range(epochs * EPOCH)
    ]
    counts = Counter(((x["step"] - 1) // EPOCH, x["prompt"]) for x in samples)
    assert counts == {(epoch, prompt): GROUP for epoch in range(epochs) for prompt in PROMPTS}
