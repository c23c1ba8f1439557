#!/usr/bin/env python3
"""Two measurements of the release build of `generate`, with distilgpt2.

`plot` runs `--compare`, prints its JSON, and draws each wait plan's latency against its CPU. It needs matplotlib.
`trace` measures what WAKELINE_TRACE costs, from runs with and without it that take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

PROGRAM = Path(__file__).parents[2] / "target/release/generate"


def generate(device: str, *flags: str, trace: str = "") -> Any:
    command = [str(PROGRAM), "The capital of France is", "--device", device, "--json", *flags]
    return json.loads(subprocess.check_output(command, env=os.environ | {"WAKELINE_TRACE": trace}))


def plot(device: str, path: Path) -> None:
    from matplotlib import figure, rcParams

    result = generate(device, "--compare")
    print(json.dumps(result))
    # The text stays text, which keeps the file small.
    rcParams["svg.fonttype"] = "none"
    picture = figure.Figure(figsize=(7.5, 2.1), layout="constrained")
    picture.suptitle(f"distilgpt2 on {result['device']}, with one await for each of {len(result['tokens'])} tokens")
    plans = [row["plan"] for row in result["plans"]]
    colours = ["#0066cc" if plan == "auto" else "#8a8a8a" for plan in plans]
    panels = {
        "From a token's end to resuming, median µs": [row["resume_us"]["p50"] for row in result["plans"]],
        "Host CPU, % of a core": [100 * row["host_cpu"] for row in result["plans"]],
    }
    for place, (title, values) in enumerate(panels.items(), 1):
        axes = picture.add_subplot(1, 2, place)
        axes.bar_label(axes.barh(plans, values, color=colours), fmt="%.3g", padding=3)
        axes.set(xlabel=title, xticks=[], xlim=(0, 1.15 * max(values)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.invert_yaxis()
    picture.savefig(path, metadata={"Date": None})


def trace_cost(device: str, rounds: int) -> None:
    slowdowns = []
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/trace.json"
        for turn in range(rounds):
            order = ["", path] if turn % 2 else [path, ""]
            rates = {trace: generate(device, "--tokens", "100", trace=trace)["tokens_per_second"] for trace in order}
            slowdowns.append(rates[""] / rates[path])
    low, middle, high = statistics.quantiles(slowdowns)
    print(f"a traced token takes {middle:.3f} times as long (quartiles {low:.3f} and {high:.3f}; goal 1.05 or less)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="opencl")
    jobs = parser.add_subparsers(dest="job", required=True)
    jobs.add_parser("plot").add_argument("file", type=Path)
    jobs.add_parser("trace").add_argument("--rounds", type=int, default=21, choices=range(2, 1000), metavar="N")
    options = parser.parse_args()
    if options.job == "plot":
        plot(options.device, options.file)
    else:
        trace_cost(options.device, options.rounds)


if __name__ == "__main__":
    main()
