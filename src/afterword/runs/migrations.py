"""What only the runs of earlier releases need: their defaults, configs, digests and checksums.

Each rule describes files that exist already, so it must not follow changes in today's code.
"""

import csv
import io
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from afterword._support.json_types import JsonObject, JsonValue
from afterword.data.kinds import CHAT_COLUMNS
from afterword.data.prompts import prompt_column, with_prompts
from afterword.data.readers.dialect import SEPARATORS
from afterword.data.readers.files import READERS, kind_of, read_text
from afterword.data.readers.folders import read_hub
from afterword.data.readers.rows import Rows
from afterword.data.table import Table, as_table, open_source, read_data, read_source
from afterword.errors import UsageError
from afterword.objectives.objective import Objective
from afterword.runs.stored_models import resolve
from afterword.settings.base import Settings
from afterword.settings.config_file import Config, storable
from afterword.settings.data import DataSettings
from afterword.settings.sources import Files

log = logging.getLogger(__name__)

# What a run did before there was a setting for it, where today's default differs.
_BEFORE_THE_SETTING: dict[str, JsonObject] = {
    "klpo": {"normalize_advantages": False, "klpo_beta_decay": False},
    "memory": {"retain_coef": 0.0, "unlikelihood_coef": 0.0},
}
# A run of format 1 may have chosen these by its model or its length, which its config cannot show.
_PERHAPS_DERIVED = ("value_lr", "record", "correction", "budget", "target_alpha", "head_width")
UNNAMED_TOOLS = "<passed from Python: list>"  # what a config held for any `tools`
_HEADER_NAMES = {"prompt", "question", "text", "completion", "messages", "chosen"}  # of format 1


def with_newer_settings(config: Config, algorithm: str) -> Config:
    """Add to a run's config the settings that are newer than it, with the values that it had."""
    former = {"frozen_precision": "fp32"} | _BEFORE_THE_SETTING.get(algorithm, {})
    missing = {name: value for name, value in former.items() if name not in config.given}
    return replace(config, derived=missing | config.derived)


def given_in_format_1(
    values: Mapping[str, JsonValue],
    settings: type[Settings],
    objective: Objective | None,
    flags: Mapping[str, object],
) -> JsonObject:
    """Pick the values that the user gave out of a config that mixes them with derived ones.

    One that would be derived again counts as derived. `objective` is the algorithm's own.
    """
    rank = values.get("lora_rank", 0)
    defaults = {name: x.default for name, x in settings.fields().items() if x.default is not None}
    usual = storable(defaults)
    usual |= {"lr": 1e-4 if rank else 1e-5, "lora_alpha": 2 * rank}
    usual["activation_checkpointing"] = False
    if values["algorithm"] == "memory":
        usual["lr"] = 1e-3
        usual.pop("steps", None)  # its stages may give it another length
    if objective is not None:
        usual |= {name: "none" if x is None else x for name, x in vars(objective).items()}
        usual["norm_len"] = values.get("max_new_tokens")
    if any(flags.get(name) not in (None, values.get(name)) for name in ("algorithm", "advantage")):
        usual |= {name: values.get(name) for name in _PERHAPS_DERIVED}
    return {name: x for name, x in values.items() if name == "algorithm" or usual.get(name) != x}


def merged_teacher(name: str) -> str:
    """Name the merged copy of a teacher, whose float32 weights earlier releases checksummed."""
    stored = resolve(name)
    return (stored.merged or stored).files.name


def wandb_id(run: Path) -> str | None:
    """Find a run's id in wandb's own files, as format 1 did not record it."""
    files = sorted(run.glob("wandb/*run-*/run-*.wandb"))
    return files[-1].stem.removeprefix("run-") if files else None


def accepts_digest(
    digest: str, version: int, name: str, source: object, settings: DataSettings
) -> bool:
    """Check whether a checkpoint whose digest is not today's may go on with the rows of `source`.

    `version` is the checkpoint's format, and `name` what it calls the table.
    """
    table = read_data(source, name, settings)
    if digest in _digests(table, settings):
        return True
    if any(digest in _digests(x, settings) for x in _former_tables(source, settings.header)):
        log.warning("%s is unchanged, but is now read more exactly than at the start.", name)
        return True
    if version == 1 and isinstance(source, str) and _was_guessed(Path(source).expanduser(), table):
        log.warning(
            "Cannot verify that the rows of %s are those that the run began with: the release "
            "that began it read such a table by guesswork. Training goes on with today's rows.",
            name,
        )
        return True
    return False


def _digests(table: Table, settings: DataSettings) -> Iterator[str]:
    """Yield a table's digest, and then the one that online methods took, with the prompt first."""
    yield table.digest()
    try:
        rows = with_prompts(table, settings, is_optional=True).rows
    except UsageError:  # these rows are no prompts
        return
    column = prompt_column(table, settings) or next(filter(None, map(table.find, CHAT_COLUMNS)), "")
    for row, original in zip(rows, table.rows, strict=True):
        if column and original.get(column) is not row["prompt"]:
            row["prompt"] = _digested_prompt(original.get(column), settings)
    yield Table(table.name, rows).digest()


def _digested_prompt(cell: JsonValue, settings: DataSettings) -> JsonValue:
    value = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(value, str) and value.startswith("[") and '"role"' in value[:200]:
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, str) and settings.chat:
        value = [{"role": "user", "content": value}]
    if settings.system_prompt is None or not isinstance(value, list) or not value:
        return value
    system = {"role": "system", "content": settings.system_prompt}
    return value if value[0].get("role") == "system" else [system, *value]


def _former_tables(source: object, header: bool | None) -> Iterator[Table]:
    """Read a source in the ways of earlier releases, which kept a repeated header as a row."""

    def read(path: Path) -> Rows:
        return READERS[kind_of(path)](path, header)

    if isinstance(source, Files):  # they read one source only
        return
    yield read_source(source, read, "data")
    # Format 1 left pandas' gaps as they were, and gave a folder to `datasets`.
    yield as_table("data", open_source(source, read, "data").values)
    if not isinstance(source, str):
        return
    path = Path(source).expanduser()
    if path.is_dir():
        with suppress(UsageError):
            yield as_table("data", read_hub(str(path), None, None).values)
    elif kind_of(path) == ".txt":  # which was a table only by its tabs
        lines = [line.rstrip() for line in read_text(path).split("\n") if line.strip()]
        yield as_table("data", lines[bool(header) :])


def _was_guessed(path: Path, table: Table) -> bool:
    """Check whether format 1's reader, DuckDB, may have found other rows in a file than we do.

    It agreed on a plain table, where each line is the header or a row, just as it stands.
    """
    if not path.is_file() or kind_of(path) not in (".csv", ".tsv", ".txt"):
        return False
    text = read_text(path)
    if kind_of(path) == ".txt" and len(table.columns) == 1:
        return False
    rows = [[cell or "" for cell in row.values()] for row in table.rows]
    cells = [cell for row in rows for cell in row]
    if any(x.startswith("'") for x in cells) and any(x.endswith("'") for x in cells):
        return True  # it could take these for quotes
    early_cells = {cell.strip().lower() for row in rows[:10] for cell in row}
    if early_cells & _HEADER_NAMES and not any(map(table.find, _HEADER_NAMES)):
        return True  # it took such a row for the header
    for separator in SEPARATORS:
        with suppress(csv.Error):
            lines = csv.reader(io.StringIO(text), delimiter=separator)
            if [line for line in lines if "".join(line).strip()] in (rows, [table.columns, *rows]):
                return False
    return True
