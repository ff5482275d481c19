"""Write a Modelfile: the prompt's form, the stops and the sampling with which a model trained."""

import logging
from pathlib import Path

from afterword.chat.codec import Codec
from afterword.chat.messages import Chat
from afterword.chat.renderer import Renderer
from afterword.chat.template import QUESTION
from afterword.errors import UsageError
from afterword.inference.ollama.importer import add_importers_keys, check_importable
from afterword.inference.ollama.template import layout_of
from afterword.methods.memory import networks
from afterword.methods.offline import q_heads
from afterword.model.io.loading import load_tokenizer
from afterword.model.io.sources import open_shape
from afterword.runs.folder import RunFolder
from afterword.runs.stored_models import StoredModel
from afterword.settings.model import ModelSettings

log = logging.getLogger(__name__)

# Ollama's own defaults cut the distribution's tail, and penalise repeated tokens.
_WHOLE_DISTRIBUTION = {"top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}


class Modelfile:
    """A model's Modelfile. Making one reads no weights, and refuses what Ollama cannot run."""

    def __init__(self, stored: StoredModel, chat: bool | None) -> None:
        shape = open_shape(stored)
        _check_only_generates(stored, has_score_head=shape.head is not None)
        tokenizer = load_tokenizer(ModelSettings(model=stored.name))
        check_importable(shape.model.config, tokenizer)
        self._stored, self._codec = stored, Codec(tokenizer, shape.model)
        self._prompting = stored.prompting or {}
        self._adds_bos = tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]
        if chat is None:
            chat = bool(tokenizer.chat_template) and not _sampled_plain_text(stored)
        self._lines = ["FROM .", *(self._chat() if chat else ["TEMPLATE {{ .Prompt }}"])]
        self._lines += self._parameters()
        self._form = "the chat template" if chat else "plain text, with no chat template"

    def write(self, folder: Path) -> None:
        """Add it to an export's folder."""
        add_importers_keys(folder, self._adds_bos)
        (folder / "Modelfile").write_bytes("\n".join([*self._lines, ""]).encode())
        log.info("The Modelfile makes prompts of %s.", self._form)

    def _chat(self) -> list[str]:
        tokenizer = self._codec.tokenizer
        renderer = Renderer(self._codec, self._prompting.get("chat_template_kwargs"))
        system = self._prompting.get("system_prompt")
        first = [{"role": "system", "content": system}] if system else []
        renderer.prompt(Chat([*first, QUESTION]))  # which tells the codec what ends a turn
        template = layout_of(renderer.template).go_template(
            added_bos=tokenizer.bos_token if self._adds_bos else ""
        )
        if "strftime_now" in str(tokenizer.chat_template):
            log.warning("Any date that the chat template writes stays today's in the Modelfile.")
        lines = [f"TEMPLATE {_quoted(template, 'chat template')}"]
        return lines + ([f"SYSTEM {_quoted(system, 'system prompt')}"] if system else [])

    def _parameters(self) -> list[str]:
        settings, companions = self._stored.settings, self._stored.companions
        saved = companions.read_json("generation_config.json") if companions else {}
        listed = saved.get("eos_token_id") or []
        ids = self._codec.eos_ids | set(listed if isinstance(listed, list) else [listed])
        stops = [*(self._codec.decode([x]) for x in sorted(ids)), *self._prompting.get("stop", [])]
        sampling = {"temperature": float(settings.get("temperature", 1)), **_WHOLE_DISTRIBUTION}
        if "max_new_tokens" in settings:
            sampling["num_predict"] = int(settings["max_new_tokens"])
        lines = [f"PARAMETER stop {_quoted(stop, 'stop string')}" for stop in stops if stop]
        return lines + [f"PARAMETER {name} {value}" for name, value in sampling.items()]


def _check_only_generates(stored: StoredModel, has_score_head: bool) -> None:
    is_reward_model = (
        has_score_head
        or stored.settings.get("algorithm") == "reward_model"
        or stored.adapter_config.get("task_type") == "SEQ_CLS"
    )
    if is_reward_model:
        raise UsageError(f"{stored.name} is a reward model, which Ollama cannot run.")
    for file, part in ((q_heads.FILE_NAME, "Q heads"), (networks.FILE_NAME, "memory")):
        if stored.side_files.find(file):
            raise UsageError(
                f"Ollama would run {stored.name} without its {part}, which only afterword reads. "
                "Leave out --ollama."
            )
    tasks = [stored.settings, *stored.settings.get("tasks", [])]
    if any(task.get("tools") or task.get("environment_factory") for task in tasks):
        raise UsageError(
            f"{stored.name} was trained with tools, whose schemas Ollama would write in another "
            "form. Leave out --ollama, and use `afterword serve`, llama.cpp's server or vLLM."
        )


def _sampled_plain_text(stored: StoredModel) -> bool:
    """Check whether the model's run sampled from plain prompts, by the first that it logged."""
    if stored.run is None or (stored.prompting or {}).get("chat"):
        return False
    first = next(RunFolder(stored.run).read("samples"), {})
    return isinstance(first.get("prompt"), str)


def _quoted(text: str, name: str) -> str:
    """Quote text for a Modelfile, which has no escapes, and drops what is not printable."""
    unfit = [x for x in text if not x.isprintable() and x not in "\n\r\t"]
    for part in ['"""'] if '"""' in text else unfit:
        raise UsageError(
            f"The {name} has {part!r}, which a Modelfile cannot hold. Leave out --ollama."
        )
    return f'"""{text}"""'
