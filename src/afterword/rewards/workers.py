"""`reward_workers`: scoring in other processes, which can be killed.

They are loky's. It starts a fresh interpreter, which is safe beside CUDA and OpenMP threads, does
not run the user's script again, and sends lambdas and closures with cloudpickle.
"""

import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import Any

import cloudpickle
import loky
from loky.backend.context import LokyContext

from afterword.errors import UsageError
from afterword.rewards import worker
from afterword.rewards.reward import Failed, Reward, RewardBatch
from afterword.user_code.functions import describe
from afterword.user_code.time_limit import OutOfTime

_LOADING_SECONDS = 600.0  # for a worker's start and imports, which reward_timeout does not count
_PARTS_PER_WORKER = 4  # so that one slow part does not leave the other workers idle

_scope: ContextVar[ExitStack | None] = ContextVar("scope", default=None)


@contextmanager
def closing_workers() -> Iterator[None]:
    """End the workers that start inside, even if a traceback or a cycle still refers to them."""
    with ExitStack() as stack:
        stack.callback(_scope.reset, _scope.set(stack))
        yield


def close_with_workers(close: Callable[[], Any]) -> None:
    """Call `close` at the end of the innermost `closing_workers`, if there is one."""
    if scope := _scope.get():
        scope.callback(close)


class Workers:
    """A process pool that ends at its first failure, with `closing_workers`, or when dropped."""

    def __init__(self, count: int) -> None:
        self.count, self._loaded = count, 0
        context = LokyContext()  # by name, it might be that of joblib's copy of loky
        reader, lifeline = context.Pipe(duplex=False)
        reaper = context.Process(target=worker.reap, args=(reader,), daemon=True)
        reaper.start()
        reader.close()
        gates = context.Semaphore(0), context.Semaphore(0)
        self._executor = loky.ProcessPoolExecutor(
            count,
            context=context,
            initializer=worker.begin,
            initargs=(lifeline, gates, multiprocessing.get_start_method(True)),
            # loky would replace a worker that grows, as one does whose reward loads a model.
            env={"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"},
        )
        self.close = weakref.finalize(self, _close, self._executor, lifeline, reaper, os.getpid())
        close_with_workers(self.close)
        self._executor.submit(int)  # starts them
        # `atexit` is too late: loky waits for its workers first, and they for a checker's threads.
        threading._register_atexit(self.close)  # type: ignore[attr-defined]

    def load(self, reward: Reward) -> int:
        """Send `reward` to every worker. Returns its key, for `score`."""
        self._loaded += 1
        with self._closing_on_failure(reward.name):
            try:
                payload = cloudpickle.dumps(reward)
            except Exception as error:
                raise UsageError(
                    f"The reward {reward.name} cannot be sent to a worker: {describe(error)}. "
                    "Give it as FILE.py:FUNCTION, which each worker imports."
                ) from error
            task = (worker.load, self._loaded, reward.name, payload, self.count)
            futures = [self._executor.submit(*task, index) for index in range(self.count)]
            _results(futures, _LOADING_SECONDS)
        return self._loaded

    def score(
        self, key: int, reward: Reward, batch: RewardBatch, seconds: float
    ) -> list[float | Failed | None]:
        """Score a batch across the workers. What the reward logs is added to `batch.logged`."""
        # An async reward overlaps its waits within one call, so it gets as few as can be.
        spans = _split(batch, reward, self.count * (1 if reward.is_async else _PARTS_PER_WORKER))
        parts = [replace(batch, completions=batch.completions[x], logged={}) for x in spans]
        with self._closing_on_failure(reward.name):
            futures = [self._executor.submit(worker.score, key, x) for x in parts]
            results = _results(futures, seconds)
        for span, (_, logged) in zip(spans, results, strict=True):
            for name, values in logged.items():
                column = batch.logged.setdefault(name, [None] * len(batch.completions))
                for index, value in zip(range(span.start, span.stop), values, strict=False):
                    column[index] = value
        return [score for scores, _ in results for score in scores]

    @contextmanager
    def _closing_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, UsageError) or not isinstance(error, Exception):
                raise
            if isinstance(error, loky.process_executor.TerminatedWorkerError):
                raise UsageError(
                    f"The reward {name} ended its worker's process: it crashed, called os._exit "
                    "or was killed, perhaps for its memory. Run such code in a process of its own."
                ) from error
            raise UsageError(
                f"The reward {name} cannot run in a worker: {describe(error)} The rows, and what "
                "it logs, must be values that can be pickled."
            ) from error


def _split(batch: RewardBatch, reward: Reward, most: int) -> list[slice]:
    """Split a batch into at most `most` parts of about equal size.

    A group is cut only if the reward cannot tell.
    """
    if reward.per_completion:
        sizes = [1] * len(batch.completions)
    else:
        sizes = [len(list(group)) for _, group in groupby(x.where for x in batch.completions)]
    edges, count = [0, *accumulate(sizes)], min(most, len(sizes))
    cuts = [edges[index * len(sizes) // count] for index in range(count + 1)]
    return [slice(*pair) for pair in pairwise(cuts)]


def _results(futures: Sequence[Future[Any]], seconds: float) -> list[Any]:
    done, waiting = wait(futures, min(seconds, threading.TIMEOUT_MAX), FIRST_EXCEPTION)
    results = [future.result() for future in futures if future in done]
    if waiting:
        raise OutOfTime
    return results


def _close(executor: Any, lifeline: Any, reaper: Any, owner: int) -> None:
    if os.getpid() != owner:  # a forked child's copy
        return
    with suppress(OSError):  # the reaper was killed
        lifeline.send(None)
    reaper.join()
    # The garbage collector may call this in any thread, even the one that would be waited for.
    executor.shutdown(wait=threading.current_thread() is threading.main_thread(), kill_workers=True)
    lifeline.close()
