"""Collect the groups of later steps while the loop trains.

Only waiting moves to other threads: for a server, for episodes, for users' rewards. The model,
reward models and every exchange between processes stay on the training thread.
"""

import logging
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from afterword._support.stopwatch import Stopwatch
from afterword.rollouts.background import BackgroundSampler
from afterword.rollouts.batches import Batches
from afterword.rollouts.collector import Scoring
from afterword.rollouts.summary import Metrics, mean
from afterword.trajectory import Trajectory
from afterword.user_code.time_limit import Thread

log = logging.getLogger(__name__)

_QUIET_SECONDS = 1.0  # of waiting at the end of a run, before the user is told why


class Start(NamedTuple):
    """One step's groups, as `Batches` finds them."""

    step: int
    position: int
    groups: int


class Lookahead:
    """This process's share of each step that has been started, and is not yet trained on."""

    def __init__(self, batches: Batches) -> None:
        self.batches, self.collector = batches, batches.collector
        self._background = BackgroundSampler(self.collector.sampler)
        self._started: deque[Future[Scoring]] = deque()
        self._errors: list[BaseException] = []  # in the order of time

    def __len__(self) -> int:
        return len(self._started)

    def next_groups(self, starts: Sequence[Start]) -> list[list[Trajectory]]:
        """Start these steps with the present weights; then finish the oldest step, and return it.

        All processes call this together.
        """
        collector, sampler = self.collector, self.collector.sampler
        with collector.stopwatch("sample"), sampler.serving():  # which gives a server the weights
            self._started.extend(map(self._start, starts))
            if not self._samples_at_once:
                with collector.waiting_for_samples():
                    self._serve_until(self._started[0])
        with collector.stopwatch("reward"), collector.stopwatch("wait"):
            has_failed = self._started[0].exception() is not None
        if has_failed:
            raise self._errors[0]  # one failure may cause others, as when it ends the workers
        trajectories = collector.finish(self._started.popleft().result())
        return self.batches.grouped(trajectories)

    def close(self) -> None:
        """Give up what was started. A reward cannot be interrupted, and is left to end."""
        self._background.close()
        if wait(self._started, _QUIET_SECONDS).not_done:
            log.warning("Waiting for the rewards of later steps to end. Their results are unused.")
            wait(self._started)
        self._started.clear()

    @property
    def _samples_at_once(self) -> bool:
        """Whether sampling is all arithmetic in this process, and so has no waiting to overlap."""
        return self.collector.episodes is None and not self.collector.sampler.is_remote

    def _start(self, start: Start) -> Future[Scoring]:
        # A stopwatch of its own, as the loop's times the training thread and waits for its device.
        sampler = self.collector.sampler if self._samples_at_once else self._background
        collector = replace(self.collector, sampler=sampler, stopwatch=Stopwatch())
        sample = partial(collector.sample, *self.batches.prompts_and_seed(*start))
        sampled = sample() if self._samples_at_once else None

        def collect() -> Scoring:
            try:
                scoring = collector.scoring(sample() if sampled is None else sampled)
                return scoring if self._background.is_closed else collector.score_ahead(scoring)
            except BaseException as error:
                self._errors.append(error)
                raise

        with closing(Thread()) as thread:
            return thread.submit(collect)

    def _serve_until(self, oldest: Future[Scoring]) -> None:
        sampler = self.collector.sampler
        sampler.wait([oldest])
        # What is left unanswered would hold the cache through the update, and start no tool.
        while not sampler.is_remote and (requests := self._background.unanswered()):
            sampler.wait(requests)


def lag_metrics(trajectories: Sequence[Trajectory], step: int) -> Metrics:
    """Measure how many steps each token's sampler is behind the weights that `step` starts from."""
    lags = [step - 1 - version for x in trajectories for version in x.sampler_versions]
    return {"lag/mean": mean(lags), "lag/max": max(lags, default=None)}
