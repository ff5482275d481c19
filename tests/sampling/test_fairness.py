"""The scheduler of a server, on a pretend machine whose clock counts steps and tokens."""

from hypothesis import given, settings
from hypothesis import strategies as st
from test_scheduler import Machine, alone, tokens

from afterword.sampling.fairness import FairScheduler


class TimedMachine(Machine):
    def __init__(self, **sizes):
        super().__init__(**sizes)
        plain = self.scheduler
        self.scheduler = FairScheduler(
            self.pool, plain.max_sequences, plain.max_tokens, plain.reuse
        )
        self.seconds = 0

    def step(self):
        before = self.read
        super().step()
        seconds = 1 + (self.read - before) / 4
        self.scheduler.note_step(seconds)
        self.seconds += seconds

    def time_call(self, prompt, count):
        job, began = self.add(prompt, count=count), self.seconds
        while job.left:
            self.step()
        return self.seconds - began


@settings(max_examples=100)
@given(
    calls=st.lists(st.tuples(tokens, st.integers(1, 9), st.integers(1, 9), st.integers(0, 4))),
    blocks=st.integers(0, 60),
    pass_tokens=st.integers(1, 30),
    reuse=st.sampled_from(["anywhere", "at ends", "nowhere"]),
)
def test_every_request_ends_as_it_would_alone(calls, blocks, pass_tokens, reuse):
    machine, wanted = TimedMachine(blocks=blocks, tokens=pass_tokens, reuse=reuse), {}
    for prompt, times, count, steps in calls:
        wanted[machine.add(prompt * times, 0, count)] = alone(prompt * times, 0, count)
        for _ in range(steps):
            if machine.scheduler.running or machine.scheduler.waiting:
                machine.step()
    machine.finish()
    assert {job: job.ids for job in machine.ended} == wanted
    assert machine.pool.available == blocks


def test_short_calls_pass_long_prompts_which_are_still_read_once_and_end():
    machine = TimedMachine(blocks=10_000, sequences=64)
    by_itself = machine.time_call([99] * 8, 8)
    long = [machine.add([3 + number] * 400) for number in range(10)]
    for number in range(5):
        machine.step()
        assert machine.time_call([20 + number] * 8, 8) <= 3 * by_itself
    assert all(job.left for job in long[1:])
    for number in range(200):  # short prompts never stop coming
        machine.time_call([30 + number] * 8, 8)
        if not any(job.left for job in long):
            break
    assert [(job.left, job.prefilled) for job in long] == [(0, 400)] * 10
