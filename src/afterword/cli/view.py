"""The commands that read a run's samples: `afterword view` and `afterword samples`."""

import logging
import os
from contextlib import closing
from pathlib import Path

from afterword.cli.flags import Parser
from afterword.errors import UsageError
from afterword.view.query import ENDINGS, Query, whole_number

log = logging.getLogger(__name__)


def add_view_flags(parser: Parser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="A run, or a folder of runs.")
    parser.add_argument(
        "--port", type=int, default=8642, metavar="P", help="By default 8642; 0 takes a free one."
    )
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="The address to listen on. Any but loopback needs a key.",
    )
    parser.add_argument(
        "--api-key", metavar="KEY", help="The key that the page asks for. Or set AFTERWORD_API_KEY."
    )


def view(runs: list[str], port: int, host: str, api_key: str | None) -> None:
    """Follow runs in a browser, and read every episode; print the page's URL."""
    from afterword.view.server import ViewServer

    with ViewServer(runs, host, port, api_key or os.environ.get("AFTERWORD_API_KEY")) as server:
        print(server.url, flush=True)
        log.info("Open that address in a browser. Ctrl-C stops.")
        server.serve_forever()


def count(text: str) -> int:
    """Read a whole number from 0. argparse names this function when it refuses one."""
    return whole_number(text, "count")


def add_samples_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="A run's folder.")
    add("--held-out", action="store_true", help="The samples of --eval-data, not of training.")
    add("--step", type=count, metavar="S", help="Only this step's.")
    add("--task", default="", metavar="NAME", help="Only this task's.")
    add("--ending", choices=ENDINGS, help="Only those that ended, were cut off, or failed.")
    add("--search", default="", metavar="TEXT", help="Only those with this text, in any case.")
    add("--where", default="", metavar="FILTER", help="Such as 'math = 0, advantage > 0'.")
    add("--sort", metavar="NAME", help="A number that --where takes, or disagreement.")
    add("--descending", action="store_true", help="From high to low.")
    for flag, about in (("--limit", "At most N."), ("--worst", "The N with the lowest reward.")):
        add(flag, type=count, metavar="N", help=about)


def samples(
    run: str,
    held_out: bool,
    step: int | None,
    task: str,
    ending: str | None,
    search: str,
    where: str,
    sort: str | None,
    descending: bool,
    limit: int | None,
    worst: int | None,
) -> None:
    """Filter, search and sort a run's samples; print JSON Lines."""
    from afterword.runs.folder import json_line
    from afterword.view.index import SampleIndex

    if worst is not None:
        if sort or descending or limit is not None:
            raise UsageError("--worst N is --sort reward --limit N. Give one or the other.")
        sort, limit = "reward", worst
    query = Query(held_out, step, task, ending or "", search, where, sort or "step", descending)
    query.conditions()  # before a long log is read
    folder = Path(run).expanduser()
    if not (folder / "metrics.jsonl").is_file():
        raise UsageError(f"{run} is not a run: it has no metrics.jsonl. Name a run's own folder.")
    path = folder / ("eval_samples.jsonl" if held_out else "samples.jsonl")
    with closing(SampleIndex(path, step)) as index:
        index.update()
        if index.log.damaged:
            log.warning("%d lines of %s could not be read.", index.log.damaged, path)
        if not index.size:
            log.warning("%s has no samples%s.", path, "" if step is None else f" of step {step}")
        for line in index.find(query, -1 if limit is None else limit):
            del line["place"]
            print(json_line(line))
