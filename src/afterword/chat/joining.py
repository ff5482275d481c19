"""Join the samples of one episode into one trajectory."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from afterword.trajectory import Row, Trajectory, Turn


def joined(samples: Sequence[Trajectory]) -> Trajectory:
    """Lay out samples in `Row`s, so that each sampled token is an action once, in its context.

    A sample extends the longest `Row` with which its prompt begins, or else starts a new one.
    """
    rows: list[Row] = []
    turns: list[Turn] = []
    for sample in samples:
        prompt = sample.prompt_ids
        held = [row.prompt_ids + row.response_ids for row in rows]
        begun = [(len(ids), place) for place, ids in enumerate(held) if prompt[: len(ids)] == ids]
        length, place = max(begun, default=(len(prompt), len(rows)))
        if not begun:
            rows.append(Row(prompt, ()))
        row, read = rows[place], prompt[length:]
        response = row.response_ids + read + sample.response_ids
        is_action = row.is_action + (False,) * len(read) + (True,) * len(sample.response_ids)
        rows[place] = Row(row.prompt_ids, response, is_action)
        start = len(response) - len(sample.response_ids)
        turns.append(Turn(place, start, len(response), sample.completion, sample.finish))

    # Numbers for each action follow the order of the rows, which is not always that of time.
    ordered = [samples[i] for i in sorted(range(len(samples)), key=lambda i: turns[i].row)]
    record = samples[0].record
    if record is not None:
        records = [sample.record.tensors for sample in ordered if sample.record]
        record = replace(
            record, tensors={k: torch.cat([x[k] for x in records]) for k in records[0]}
        )
    *earlier, last = rows
    return replace(
        samples[0],
        **last._asdict(),
        earlier=tuple(earlier),
        finish=samples[-1].finish,
        sampler_logprobs=tuple(x for sample in ordered for x in sample.sampler_logprobs),
        sampler_entropies=tuple(x for sample in ordered for x in sample.sampler_entropies),
        sampler_versions=tuple(x for sample in ordered for x in sample.sampler_versions),
        prefilled=sum(sample.prefilled for sample in samples),
        record=record,
        turns=tuple(turns),
        notes={"turns": len(turns)},
    )
