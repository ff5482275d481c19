"""`export`: write a run or a checkpoint as a model to ship, with its card."""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Unpack

from afterword._support.generators import kept_generators
from afterword._support.json_types import JsonObject
from afterword.errors import UsageError, explained_failures, is_disk_full
from afterword.inference.model_card import model_card
from afterword.inference.ollama.modelfile import Modelfile
from afterword.inference.settings import ExportSettings
from afterword.keywords import ExportKeywords
from afterword.methods.memory import networks
from afterword.methods.offline import q_heads
from afterword.model.io.converting import save_as_model
from afterword.runs.stored_models import resolve

log = logging.getLogger(__name__)

_MOST_SCORE_BYTES = 1_000_000


@kept_generators()
def export(model: object, **settings: Unpack[ExportKeywords]) -> Path:
    """Write a run or a checkpoint to `out`, as a model that transformers loads. Returns `out`."""
    return write_export(ExportSettings.parse({**settings, "model": model}))


def write_export(given: ExportSettings) -> Path:
    if not isinstance(given.model, str):
        raise UsageError("export takes a name or a folder. For a run from Python, give run.folder.")
    scores = [(file.name, line) for file in given.scores for line in _read_scores(file)]
    out, stored = given.out.expanduser(), resolve(given.model)
    modelfile = Modelfile(stored, given.chat) if given.ollama else None
    with explained_failures(), _filling(out) as folder:
        save_as_model(given.model, folder, as_adapter=given.adapter, precision=given.save_precision)
        for name in (q_heads.FILE_NAME, networks.FILE_NAME):
            file = stored.side_files.find(name)
            if file:
                shutil.copyfile(file, folder / name)
                log.warning("Only afterword reads %s: transformers loads the model alone.", name)
        if modelfile:
            modelfile.write(folder)
        card = model_card(stored, folder, out.resolve().name, scores)
        (folder / "README.md").write_text(card, encoding="utf-8")
    if given.adapter:
        _warn_of_local_base(out)
    log.info("The export is in %s, with its model card as README.md.", out)
    return out


@contextmanager
def _filling(out: Path) -> Iterator[Path]:
    """Yield a folder whose files move into `out` once all are written.

    `out` itself is never replaced, as it may be a mounted volume or a cloned repository.
    """
    is_new = not out.exists()
    try:
        if not is_new and any(not x.name.startswith(".") for x in out.iterdir()):
            raise UsageError(f"{out} is not an empty folder. Choose a new --out.")
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".export-", out) as name:
            yield Path(name)
            for file in sorted(Path(name).iterdir()):
                file.rename(out / file.name)
    except OSError as error:
        if is_disk_full(error):
            raise
        raise UsageError(f"Cannot write {out}: {error.strerror}. Choose a new --out.") from error
    finally:
        if is_new:
            with suppress(OSError):  # it stays unless it is empty
                out.rmdir()


def _read_scores(file: Path) -> list[JsonObject]:
    cure = f"Make it with `afterword eval ... > {file.name}`."
    try:
        with file.expanduser().open("rb") as opened:
            content = opened.read(_MOST_SCORE_BYTES)
        lines = [json.loads(line) for line in content.splitlines() if line.strip()]
    except OSError as error:
        raise UsageError(f"Cannot read the scores {file}: {error.strerror}. {cure}") from None
    except (ValueError, RecursionError):
        lines = []
    are_scores = lines and all(isinstance(x, dict) and "reward/mean" in x for x in lines)
    if not are_scores or len(content) == _MOST_SCORE_BYTES:
        raise UsageError(f"{file} does not hold an evaluation's scores. {cure}")
    return lines


def _warn_of_local_base(folder: Path) -> None:
    base = json.loads((folder / "adapter_config.json").read_bytes()).get("base_model_name_or_path")
    if base and Path(base).exists():
        log.warning(
            "The adapter's base is the folder %s, which others do not have. Ship that too, or "
            "leave out --adapter.",
            base,
        )
