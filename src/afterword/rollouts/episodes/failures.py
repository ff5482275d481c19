"""Note why an episode failed, and tell the user which of a batch did."""

import logging
import socket
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from afterword._support.terminal import one_line
from afterword.sampling.interface import SampleRequest
from afterword.trajectory import Trajectory
from afterword.user_code.functions import describe

log = logging.getLogger(__name__)

_MOST_KINDS = 6  # of failure, in one warning


@dataclass(frozen=True)
class Failure:
    """Why an episode or a call gave no result: it raised, timed out or gave something invalid."""

    reason: str
    error: Exception | None = None  # that was raised, if one was
    has_crashed: bool = False  # the user's own code raised or exited, and not for an outage

    @classmethod
    def raised(cls, name: str, error: Exception) -> "Failure":
        return cls(f"{name} raised {describe(error)}", error, has_crashed=not _is_outage(error))


def failed(trajectory: Trajectory, failure: Failure, output: str = "") -> Trajectory:
    """Mark an episode as failed, with no reward. A crash before any reply is not the model's."""
    notes = trajectory.notes | {"failure": failure.reason}
    if output:
        notes["output"] = output
    if failure.has_crashed and trajectory.turns:
        notes["crashed"] = True
    return replace(trajectory, reward=None, reward_parts={}, notes=notes)


def _is_outage(error: BaseException | None) -> bool:
    """Check whether an error came from a connection, and so says nothing about the model.

    Clients wrap such errors in their own, so this looks through the causes.
    """
    seen = []
    while error is not None and error not in seen:
        if isinstance(error, ConnectionError | TimeoutError | socket.gaierror):
            return True
        seen.append(error)
        error = error.__cause__ or error.__context__
    return False


def warn_of_failures(trajectories: Sequence[Trajectory], requests: Sequence[SampleRequest]) -> None:
    """Name the commonest failures, each with its first row and the end of that one's output."""
    kinds: dict[str, list[int]] = defaultdict(list)
    for place, trajectory in enumerate(trajectories):
        if "failure" in trajectory.notes:
            kinds[trajectory.notes["failure"]].append(place)
    if not kinds:
        return
    lines = [f"Lost {sum(map(len, kinds.values()))} of {len(trajectories)} rollouts."]
    crashed = sum("crashed" in trajectory.notes for trajectory in trajectories)
    if crashed:
        lines[0] += f" {crashed} of them crashed after a reply, which counts against the model."
    for failure, places in sorted(kinds.items(), key=lambda x: -len(x[1]))[:_MOST_KINDS]:
        output = trajectories[places[0]].notes.get("output")
        ending = f" Its output ends: {output!r}" if output else ""
        count = f"{len(places)}, first on {requests[places[0]].name}"
        lines.append(f"  {count}: {one_line(failure.rstrip('.'), 400)}.{ending}")
    log.warning("%s", "\n".join(lines))
