"""Sealing a rollout with a digest, and verifying one. It shows damage, and is no signature."""

import json
import math
from dataclasses import replace
from typing import Any

import torch

from afterword.chat.pictures.picture import Picture, PictureToken
from afterword.errors import UsageError
from afterword.methods.klpo.recorder import digest_of
from afterword.trajectory import SamplerRecord, Trajectory

_TOLERANCE = 1e-3  # on a total probability: float32, summed over a large vocabulary
_TENSORS = {
    "moment": {"mu"},
    "sparse": {"ids", "weights", "logprobs"},
    "hidden": {"hidden"},
    "dense": {"q"},
}
# Listed, so that a field added to Trajectory cannot change the digest of what is already stored.
_FIELDS = (
    "name prompt_ids response_ids is_action finish sampler_logprobs sampler_entropies temperature "
    "version reward reward_parts group row prompt completion notes"
)
_RECORD_FIELDS = "kind vocabulary head correction"


def plain_fields(rollout: Trajectory) -> dict[str, Any]:
    """Return a rollout's fields as JSON holds them, without the tensors and the digest."""
    fields = {name: getattr(rollout, name) for name in _FIELDS.split()}
    if rollout.earlier:
        fields["earlier"] = rollout.earlier
    if rollout.task:
        fields["task"] = rollout.task
    if rollout.record is not None:
        fields["record"] = {name: getattr(rollout.record, name) for name in _RECORD_FIELDS.split()}
    return json.loads(json.dumps(fields, default=_as_text))


def _as_text(value: object) -> str:
    return repr(value) if isinstance(value, Picture) else str(value)


def sealed(rollout: Trajectory) -> Trajectory:
    """Return a copy of the rollout that carries its digest."""
    return replace(rollout, digest=_digest(rollout))


def verify(rollout: Trajectory) -> None:
    """Raise a UsageError, naming the rollout, unless it is unchanged and makes sense."""
    problem = "its digest does not match, so it was damaged or edited"
    if rollout.digest == _digest(rollout):
        problem = _fields_problem(rollout) or _record_problem(rollout)
    if problem:
        raise UsageError(f"The rollout {rollout.name!r} is refused: {problem}.")


def _digest(rollout: Trajectory) -> str:
    tensors = rollout.record.tensors if rollout.record else {}
    return digest_of(json.dumps(plain_fields(rollout), sort_keys=True), tensors)


def _fields_problem(rollout: Trajectory) -> str:
    if type(rollout.version) is not int or rollout.version < 0:
        return "it has no sampler version"
    if rollout.finish not in ("eos", "length"):
        return "it has no ending"
    if not _is_finite(rollout.reward):
        return "its reward is not a finite number"
    if not _is_finite(rollout.temperature) or rollout.temperature <= 0:
        return "its temperature is not a positive number"
    if not rollout.prompt_ids or not rollout.action_ids:
        return "its prompt or response is empty"
    if rollout.record is None:
        return "it has no record of the sampler's distribution"
    ids = [token for row in rollout.rows for token in (*row.prompt_ids, *row.response_ids)]
    text = (token for token in ids if type(token) is not PictureToken)
    if not all(type(token) is int and 0 <= token < rollout.record.vocabulary for token in text):
        return "it has ids that are not integers within the vocabulary"
    actions = len(rollout.action_ids)
    if len(rollout.sampler_logprobs) != actions or len(rollout.sampler_entropies) != actions:
        return "it does not have one log-prob and entropy for each action"
    if not all(map(_is_finite, rollout.sampler_logprobs + rollout.sampler_entropies)):
        return "it has an action of probability zero"
    return ""


def _record_problem(rollout: Trajectory) -> str:
    record, actions = rollout.record, torch.tensor(rollout.action_ids)
    assert isinstance(record, SamplerRecord)
    tensors = record.tensors
    if not _TENSORS.get(record.kind, {None}) <= tensors.keys():
        return f"it lacks the tensors of a {record.kind} record"
    if any(len(x) != len(actions) or not x.isfinite().all() for x in tensors.values()):
        return "its record is not finite, or not as long as its response"
    if record.kind in ("moment", "hidden"):
        return "" if record.head else "it does not say which head made it"
    q = tensors["q" if record.kind == "dense" else "weights"]
    is_partial = record.kind == "sparse" and record.correction not in ("mc", "stratified_safe")
    excess = q.sum(-1) - 1
    if (q < 0).any() or ((excess if is_partial else excess.abs()) > _TOLERANCE).any():
        return "its q is negative or not normalised"
    if record.kind == "sparse":
        ids = tensors["ids"]
        inside = not ids.is_floating_point() and ((ids >= 0) & (ids < record.vocabulary)).all()
        return "" if inside else "it has ids that are not integers within the vocabulary"
    if q.shape[1:] != (record.vocabulary,):
        return "its q is not as long as the vocabulary"
    return "" if q[range(len(actions)), actions].all() else "it has an action of probability zero"


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
