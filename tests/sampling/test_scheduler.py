"""The scheduler under random arrivals, cancellations, weight changes and too small a cache."""

import zlib
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afterword.sampling.blocks import BlockPool
from afterword.sampling.scheduler import ScheduledSequence, Scheduler


@dataclass(eq=False)
class Job(ScheduledSequence):
    seed: int = 0
    left: int = 0
    arrived: int = 0  # the weights' version then
    prompt: tuple = field(default_factory=tuple)


def next_token(seed, context):
    return zlib.crc32(bytes([seed, *context])) % 3


def alone(prompt, seed, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(next_token(seed, ids))
    return ids


class Machine:
    """Stands for the model. A slot holds its token's whole prefix, as a real key depends on it."""

    def __init__(self, blocks=1000, block_tokens=4, sequences=8, tokens=1000, reuse="anywhere"):
        self.pool = BlockPool(blocks, block_tokens)
        self.scheduler = Scheduler(self.pool, sequences, tokens, reuse)
        self.memory, self.version, self.ended, self.read = {}, 0, [], 0
        self.decoded = 0

    def add(self, prompt, seed=0, count=2, is_private=False):
        job = Job(list(prompt), is_private=is_private, seed=seed, left=count, prompt=tuple(prompt))
        job.arrived = self.version
        self.scheduler.waiting.append(job)
        return job

    def write(self, job, start, stop):
        if self.scheduler.reuse == "at ends":
            assert (job.state or []) == job.ids[:start]
            job.state = job.ids[:stop]
        for position in range(start, stop):
            owner = job if job.is_private else None
            self.memory[job.slots[position]] = job.ids[: position + 1], self.version, owner

    def step(self, keeps_responses=True):
        chunks, jobs, followers = self.scheduler.schedule()
        assert chunks or jobs
        assert sum(x.stop - x.start for x in chunks) <= self.scheduler.max_tokens
        assert len(self.scheduler.running) <= self.scheduler.max_sequences
        in_use = {span.block for job in self.scheduler.running for span in job.spans}
        assert len(in_use) <= self.pool.capacity or len(self.scheduler.running) == 1
        for job, start, stop, twins in chunks:
            self.write(job, start, stop)
            self.read += stop - start
            for twin in twins:
                twin.state = job.state
        for job in () if chunks else jobs:
            if job in followers:
                job.state = followers[job].state
            else:
                self.write(job, len(job.ids) - 1, len(job.ids))
                self.decoded += 1
        for job in jobs:
            seen = [self.memory[slot] for slot in job.slots]
            assert [prefix for prefix, _, _ in seen] == [job.ids[: i + 1] for i in range(len(seen))]
            assert min(version for _, version, _ in seen) >= job.arrived
            assert {owner for _, _, owner in seen} == {job if job.is_private else None}
            job.ids.append(next_token(job.seed, [prefix[-1] for prefix, _, _ in seen]))
            job.left -= 1
        for job in [job for job in jobs if not job.left]:
            self.scheduler.remove(job, len(job.ids if keeps_responses else job.prompt))
            self.ended.append(job)

    def change_weights(self):
        self.version += 1
        self.scheduler.forget()

    def finish(self):
        for _ in range(20_000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.step()
        raise AssertionError("It does not end.")


tokens = st.lists(st.integers(0, 2), min_size=1, max_size=14)
events = st.one_of(
    st.tuples(st.just("arrive"), tokens, st.integers(1, 4), st.integers(1, 12), st.booleans()),
    st.tuples(st.just("continue"), tokens, st.integers(0, 99)),
    st.tuples(st.just("cancel"), st.integers(0, 99)),
    st.tuples(st.just("run"), st.integers(1, 8), st.booleans()),
    st.tuples(st.just("change")),
)


@settings(max_examples=400)
@given(
    script=st.lists(events, max_size=30),
    blocks=st.integers(0, 24),
    block_tokens=st.integers(1, 6),
    sequences=st.integers(1, 8),
    pass_tokens=st.integers(1, 30),
    reuse=st.sampled_from(["anywhere", "at ends", "nowhere"]),
)
def test_every_request_ends_as_it_would_alone_and_no_block_leaks(
    script, blocks, block_tokens, sequences, pass_tokens, reuse
):
    machine, wanted = Machine(blocks, block_tokens, sequences, pass_tokens, reuse), {}
    scheduler = machine.scheduler

    def add(prompt, seed, count, is_private=False):
        wanted[machine.add(prompt, seed, count, is_private)] = alone(prompt, seed, count)

    for event in script:
        match event, [*scheduler.running, *scheduler.waiting]:
            case ("arrive", prompt, copies, count, is_private), _:
                for seed in range(copies):
                    add(prompt, seed, count, is_private)
            case ("continue", more, choice), _ if machine.ended:
                add(machine.ended[choice % len(machine.ended)].ids + more, 0, 3)
            case ("cancel", choice), [*live] if live:
                scheduler.remove(job := live[choice % len(live)], keep=len(job.prompt))
                del wanted[job]
            case ("run", steps, keeps_responses), _:
                for _ in range(steps):
                    if scheduler.running or scheduler.waiting:
                        machine.step(keeps_responses)
            case ("change",), _:
                machine.change_weights()
    machine.finish()
    assert {job: job.ids for job in machine.ended} == wanted
    assert machine.pool.available == blocks
    machine.change_weights()
    assert sorted(machine.pool._free) == list(range(machine.pool.made))


@pytest.mark.parametrize("pass_tokens", [5, 1000])
def test_a_common_prefix_and_a_groups_prompt_are_read_once(pass_tokens):
    machine = Machine(tokens=pass_tokens)
    for own in ([0, 1], [1, 1, 1]):
        for seed in range(4):
            machine.add([2] * 9 + own, seed)
    machine.finish()
    assert machine.read == 9 + 2 + 3


@given(seeds=st.lists(st.integers(0, 9), min_size=2, max_size=8), block_tokens=st.integers(1, 6))
def test_a_group_decodes_each_distinct_prefix_once(seeds, block_tokens):
    machine = Machine(block_tokens=block_tokens)
    jobs = [machine.add([2] * 5, seed, count=7) for seed in seeds]
    machine.finish()
    assert machine.decoded == len({tuple(x.ids[:end]) for x in jobs for end in range(6, 12)})


@pytest.mark.parametrize("reuse", ["anywhere", "at ends"])
def test_a_later_turn_reads_only_what_is_new_until_the_weights_change(reuse):
    machine = Machine(reuse=reuse)
    job = machine.add([2] * 9, count=6)
    for turn in range(1, 4):
        machine.finish()
        job = machine.add([*job.ids, 1, 1], count=6)
        assert machine.read == 9 + 3 * (turn - 1)  # two new tokens, and the last that was drawn
    machine.change_weights()
    machine.finish()
    assert machine.read == 9 + 3 * 2 + len(job.prompt)
