"""Train on many faulty agents at once, and check each step against what they saw."""

import gc
import json
import shlex
import sys
import threading

import faulty_agent
import psutil
import tiny

import afterword


class Audit(afterword.Callback):
    def __init__(self, rows, folder):
        self.rows, self.folder, self.usage, self.faults = rows, folder, [], set()

    def on_batch(self, run, trajectories):
        for x in trajectories:
            row = self.rows[x.row]
            self.faults.add(row["fault"])
            assert ("failure" in x.notes) == (row["fault"] in faulty_agent.LOST), x.notes
            if "failure" in x.notes:
                assert x.reward == (0 if row["fault"] == "crash" else None)
                continue
            assert x.reward == int(row["prompt"])
            for ids, *_ in x.rows:
                text = run.tokenizer.decode(list(ids))
                assert text.partition("<eos>")[0].endswith(f":{row['prompt']}"), text
            seen = json.loads((self.folder / row["prompt"]).read_text())
            assert len(x.turns) == len(seen) == 2
            for turn, text in zip(x.turns, seen, strict=True):
                assert turn.text.strip() == text or "think>" in turn.text  # which is set apart
            assert len(x.action_ids) == sum(turn.stop - turn.start for turn in x.turns)
            assert not x.earlier or "think>" in x.turns[0].text
        gc.collect()
        process = psutil.Process()
        commands = [x for x in process.children(True) if faulty_agent.__file__ in str(x.cmdline())]
        assert not commands
        self.usage.append((threading.active_count(), process.num_fds(), process.memory_info().rss))


def train(folder, as_command, agents, steps):
    """A tenth of the agents go wrong. Returns each step's threads, open files and memory."""
    rows = [{"prompt": str(n), "fault": None, "folder": str(folder)} for n in range(agents * steps)]
    for count, row in enumerate(rows[::10]):
        row["fault"] = faulty_agent.FAULTS[count % 4]
    command = shlex.join([sys.executable, "-S", faulty_agent.__file__])
    audit, tokenizer = Audit(rows, folder), tiny.tokenizer()
    run = afterword.train(
        **{"agent_command": command} if as_command else {"agent": faulty_agent.agent},
        model=tiny.model(),
        tokenizer=tokenizer,
        algorithm="reinforce_pp",
        data=rows,
        shuffle=False,
        steps=steps,
        prompts_per_step=agents,
        group_size=1,
        max_new_tokens=4,
        agent_timeout=10,  # so that a busy machine loses no healthy agent
        callbacks=[audit],
        out=folder / "run",
        **{"precision": "fp32", "device": "cpu", "trackers": "none", "checkpoint_every": 0},
        **{"quiet": True, "report": False},
    )
    assert audit.faults == {None, *faulty_agent.FAULTS}
    assert all(x["mismatch/max"] < 1e-4 for x in tiny.lines(run.folder / "metrics.jsonl"))
    return audit.usage
