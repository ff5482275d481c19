"""The stored measurements as Markdown and as a chart."""

from statistics import mean, median

import matplotlib.pyplot as plt

from benchmarks.common import FIGURES


def show(results):
    steps, against = _of_kind(results, "steps"), _of_kind(results, "against")
    print(*{f"\n{x['processor']}, {x['threads']} threads" for x in results.values()})
    if steps:
        _table({name: _times(result) for name, result in steps.items()})
        _table({name: _phases(result) for name, result in steps.items()})
        _table({name: _memory(result) for name, result in steps.items()})
        _chart(steps)
    if against:
        _table({name: _against(result) for name, result in against.items()})
    if race := results.get("race"):
        ours = race["runs"]["afterword"]
        rows = {side: _race(runs, ours) for side, runs in race["runs"].items()}
        _table(rows, f"To held-out reward 0.85, {race['precision']}")
    for run in results.get("logits", {}).get("runs", ()):
        print(f"\n150,000 words, {run['tokens']} tokens in a pass: {run['peak_gib']:.2f} GiB")
    if bf16 := results.get("bf16"):
        print("\nLog-prob gap in bfloat16:", {k: round(x, 4) for k, x in bf16["gaps"].items()})
        print("The demo's held-out reward, before and after, by seed:", bf16["demo"])


def _of_kind(results, kind):
    return {
        ", ".join(key.split("/")[1:]): result
        for key, result in results.items()
        if key.startswith(f"{kind}/")
    }


def _against(result):
    ours, theirs = result["afterword"][1:], result["other"][1:]
    seconds, other = (sum(step["seconds"] for step in steps) for steps in (ours, theirs))
    computed, distinct = (sum(step[key] for step in ours) for key in ("computed", "distinct"))
    return {
        "afterword": f"{seconds / len(ours):.2f} s",
        "The other commit": f"{other / len(theirs):.2f} s at {result['commit']}",
        "Speed-up": f"{other / seconds:.2f}x",
        "Tokens sampled": " and ".join(f"{sum(x['tokens'] for x in y):,}" for y in (ours, theirs)),
        "Computed, of distinct": f"{computed:,} of {distinct:,}",
        "Peak memory": " and ".join(f"{x[-1]['peak_gib']:.1f}" for x in (ours, theirs)) + " GiB",
    }


def _timed(steps, key="seconds"):
    return median(step[key] for step in steps[1:])


def _times(result):
    ours, theirs, peer = _timed(result["afterword"]), _timed(result["trl"]), result["peer"]
    return {
        "afterword": f"{ours:.1f} s",
        "TRL": f"{theirs:.1f} s",
        "Speed-up": f"{theirs / ours:.1f}x",
        "Tokens sampled": " and ".join(
            f"{_timed(result[side], 'tokens'):,.0f}" for side in ("afterword", "trl")
        ),
        "TRL's micro-batch": f"{peer['micro_batch']}" + ", continuous" * peer["continuous"],
    }


def _phases(result):
    steps, best = result["afterword"], max(result["rates"])
    rate = median(step["flop"] / step["seconds"] for step in steps[1:])
    phases = ("sampling", "gradient", "optimiser")
    return {phase.capitalize(): f"{_timed(steps, phase):.1f} s" for phase in phases} | {
        "Useful GFLOP/s": f"{rate / 1e9:.0f}",
        "Best matmul": f"{best / 1e9:.0f}",
        "Share": f"{rate / best:.0%}",
    }


def _memory(result):
    ours, fastest = (result[side][-1]["peak_gib"] for side in ("afterword", "trl"))
    eight = next(trial.get("peak_gib") for trial in result["trials"] if trial["micro_batch"] == 8)

    def compared(theirs):
        return f"{theirs:.1f} GiB (ours is {ours / theirs:.0%})" if theirs else "failed"

    return {
        "afterword": f"{ours:.1f} GiB",
        "TRL at its fastest": compared(fastest),
        "TRL's first step with micro-batches of 8": compared(eight),
    }


def _race(runs, ours):
    theirs, own = (sum(run["seconds"] for run in each) for each in (runs, ours))
    return {
        "Seconds": ", ".join(f"{run['seconds']:.0f}" for run in runs),
        "Steps": ", ".join(">" * (not run["reached"]) + str(run["steps"]) for run in runs),
        "Reward there": f"{mean(run['curve'][-1] for run in runs):.2f}",
        "Times ours": f"{theirs / own:.1f}",
    }


def _table(rows, corner="Workload"):
    columns = [corner, *next(iter(rows.values()))]
    print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for name, row in rows.items():
        print("| " + " | ".join([name, *row.values()]) + " |")


def _chart(steps):
    figure, axes = plt.subplots(figsize=(7.5, 1 + 0.6 * len(steps)), layout="constrained")
    for side, label, shift, colour in (
        ("afterword", "afterword", -0.2, "C0"),
        ("trl", "TRL", 0.2, "0.7"),
    ):
        seconds = [_timed(result[side]) for result in steps.values()]
        places = [place + shift for place in range(len(steps))]
        axes.bar_label(axes.barh(places, seconds, 0.4, color=colour, label=label), fmt=" %.1f")
    axes.set_yticks(range(len(steps)), list(steps))
    axes.set_xlabel("seconds a step, on a CPU")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.legend(frameon=False)
    figure.savefig(FIGURES / "speed.png", dpi=110)
