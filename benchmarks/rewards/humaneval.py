"""Score HumanEval's own solutions, and their emptied versions, with the reward `code`.

It needs `pip install human-eval`, and exits with 1 if a verdict is wrong or the rate is too low.
"""

import sys
import time

from afterword.data.table import Table
from afterword.rewards.code.reward import code_reward
from afterword.rewards.code.running import most_at_once
from afterword.rewards.reward import Completion, RewardBatch
from afterword.settings.reward import RewardSettings
from benchmarks.common import record

LEAST_RATE = 20


def scored(reward, rows, replies):
    completions = [
        Completion(row, row["task_id"], text, text, (), (text,), (text,))
        for row, text in zip(rows, replies, strict=True)
    ]
    began = time.perf_counter()
    scores = reward.score(RewardBatch(completions))
    return {"passed": int(sum(scores)), "per_second": len(rows) / (time.perf_counter() - began)}


if __name__ == "__main__":
    from human_eval.data import read_problems

    rows = list(read_problems().values())
    reward = code_reward(Table("HumanEval", rows), RewardSettings.parse({}).code_timeout)
    own = scored(reward, rows, [row["canonical_solution"] for row in rows])
    emptied = scored(reward, rows, ["    pass\n"] * len(rows))
    record(
        "humaneval", {"rows": len(rows), "at_once": most_at_once(), "own": own, "emptied": emptied}
    )
    is_right = (own["passed"], emptied["passed"]) == (len(rows), 0)
    sys.exit(0 if is_right and own["per_second"] >= LEAST_RATE else 1)
