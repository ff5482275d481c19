"""Collect the groups of later steps while the loop trains.

Only waiting moves to other threads: for a server, for episodes, for users' rewards. The model,
reward models and every exchange between processes stay on the training thread.
"""

import logging
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait

from afterword._support.stopwatch import Stopwatch
from afterword.rollouts.background import BackgroundSampler
from afterword.rollouts.mixture import Mixture, Pick
from afterword.rollouts.summary import Metrics, mean
from afterword.rollouts.task import Scoring
from afterword.trajectory import Trajectory
from afterword.user_code.threads import in_thread

log = logging.getLogger(__name__)

_QUIET_SECONDS = 1.0  # of waiting at the end of a run, before the user is told why

Start = tuple[list[Pick], tuple[int, ...]]  # a step's prompts and seed
_Started = Future[tuple[list[Trajectory], list[Scoring] | None]]


class Lookahead:
    """This process's share of each step that has been started, and is not yet trained on."""

    def __init__(self, mixture: Mixture) -> None:
        self._mixture = mixture
        self._background = BackgroundSampler(mixture.sampler)
        self._started: deque[_Started] = deque()
        self._errors: list[BaseException] = []  # in the order of time

    def __len__(self) -> int:
        return len(self._started)

    def next_step(self, starts: Sequence[Start]) -> list[Trajectory]:
        """Start these steps with the present weights; then finish the oldest step, and return it.

        All processes call this together.
        """
        mixture, stopwatch = self._mixture, self._mixture.stopwatch
        with stopwatch("sample"), mixture.sampler.serving():  # which gives a server the weights
            self._started.extend(map(self._start, starts))
            if mixture.may_wait:
                with mixture.waiting_for_samples():
                    self._serve_until(self._started[0])
        with stopwatch("reward"), stopwatch("wait"):
            has_failed = self._started[0].exception() is not None
        if has_failed:
            raise self._errors[0]  # one failure may cause others, as when it ends the workers
        return mixture.score(*self._started.popleft().result())

    def close(self) -> None:
        """Give up what was started. A reward cannot be interrupted, and is left to end."""
        self._background.close()
        if wait(self._started, _QUIET_SECONDS).not_done:
            log.warning("Waiting for the rewards of later steps to end. Their results are unused.")
            wait(self._started)
        self._started.clear()

    def _start(self, start: Start) -> _Started:
        may_wait = self._mixture.may_wait
        sampler = self._background if may_wait else self._mixture.sampler
        # A stopwatch of its own, as the loop's times the training thread and waits for its device.
        mixture = self._mixture.using(sampler, Stopwatch())
        # Otherwise sampling is all arithmetic in this process, and has no waiting to overlap.
        sampled = None if may_wait else mixture.sample(*start)

        def collect() -> tuple[list[Trajectory], list[Scoring] | None]:
            try:
                trajectories = mixture.sample(*start) if sampled is None else sampled
                is_unused = self._background.is_closed
                return trajectories, None if is_unused else mixture.score_ahead(trajectories)
            except BaseException as error:
                self._errors.append(error)
                raise

        return in_thread(collect)

    def _serve_until(self, oldest: _Started) -> None:
        sampler = self._mixture.sampler
        sampler.wait([oldest])
        # What is left unanswered would hold the cache through the update, and start no tool.
        while not sampler.is_remote and (requests := self._background.unanswered()):
            sampler.wait(requests)


def lag_metrics(trajectories: Sequence[Trajectory], step: int) -> Metrics:
    """Measure how many steps each token's sampler is behind the weights that `step` starts from."""
    lags = [step - 1 - version for x in trajectories for version in x.sampler_versions]
    return {"lag/mean": mean(lags), "lag/max": max(lags, default=None)}
