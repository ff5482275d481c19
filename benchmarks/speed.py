"""Time a step of afterword beside one of TRL's GRPOTrainer, each in a process of its own.

FOLDER holds `workloads.py`, which fixes the models, prompts and reward, and `peer_trl.py`, which
times TRL on them. Both sides train all weights with AdamW and no KL term. The first step is
warm-up; the figure is the median of the rest.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
from pathlib import Path


def time_afterword(folder, name, precision, steps):
    import afterword  # isort: skip - before torch, as the command does

    from common import train

    sys.path.insert(0, str(folder))
    import workloads

    class Collect(afterword.Callback):
        def on_step(self, run, metrics):
            lines.append(metrics)

    workload, lines = workloads.WORKLOADS[name], []
    train(
        model=workload.model,
        data=workloads.prompts(workload),
        reward=workloads.reward,
        steps=steps,
        prompts_per_step=workload.prompts_per_step,
        group_size=workload.group_size,
        max_new_tokens=workload.max_new_tokens,
        lr=1e-6,  # TRL's default
        shuffle=False,
        precision=precision,
        callbacks=[Collect()],
    )
    names = {"step_seconds": "time/step", "sample_seconds": "time/sample", "gap": "mismatch/mean"}
    result = {
        key: statistics.median(line[name] for line in lines[1:]) for key, name in names.items()
    }
    return result | {"peak_rss_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def last_line(*command):
    output = subprocess.check_output([sys.executable, "-B", *map(str, command)], text=True)
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--workloads", nargs="+", default=["reviews", "math", "fewshot"])
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="time afterword only, in this process")
    given = parser.parse_args()
    for name in given.workloads:
        if given.alone:
            print(json.dumps(time_afterword(given.folder, name, given.precision, given.steps)))
            continue
        shared = ["--precision", given.precision, "--steps", given.steps]
        ours = last_line(__file__, given.folder, "--alone", "--workloads", name, *shared)
        theirs = last_line(given.folder / "peer_trl.py", name, *shared)
        result = {"workload": name, "precision": given.precision, "afterword": ours, "trl": theirs}
        print(
            json.dumps(result | {"speed_up": theirs["step_seconds"] / ours["step_seconds"]}),
            flush=True,
        )


if __name__ == "__main__":
    main()
