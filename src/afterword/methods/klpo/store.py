"""The rollout store: a folder of safetensors shards, each of which appears only when whole."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from afterword._support import atomic
from afterword._support.formats import VERSIONS, check_version
from afterword.chat.pictures.picture import Picture, PictureToken, read_picture
from afterword.errors import UsageError
from afterword.methods.klpo.integrity import plain_fields, sealed, verify
from afterword.methods.klpo.recorder import OutputLayer
from afterword.trajectory import Row, SamplerRecord, Trajectory, rows_of

_PICTURE = "picture"  # begins the name of a tensor that holds one's file
_TUPLES = ("prompt_ids", "response_ids", "is_action", "sampler_logprobs", "sampler_entropies")


class Store:
    """A folder of rollouts with their sampler records, and the heads that those need."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        if not (self.path / "store.json").is_file():
            raise UsageError(f"{path} is not a rollout store. Make one with `afterword collect`.")
        with _reading(self.path / "store.json"):
            self.about = json.loads((self.path / "store.json").read_text(encoding="utf-8"))
            check_version("store", self.about.pop("format_version"), self.path)

    @classmethod
    def open_or_create(cls, path: Path, about: dict[str, Any]) -> "Store":
        """Open a store, creating it if need be. `about` is what all its rollouts must share."""
        if not (path / "store.json").exists():
            path.mkdir(parents=True, exist_ok=True)
            text = json.dumps({"format_version": VERSIONS["store"], **about})
            atomic.write_text(path / "store.json", text)
        store = cls(path)
        store.check_shares(about)
        return store

    def check_shares(self, about: dict[str, Any]) -> None:
        """Refuse a store that was made with other values than those in `about`."""
        for name, value in about.items():
            if self.about.get(name) != value:
                raise UsageError(
                    f"The store {self.path} was made with another {name} ({self.about.get(name)}, "
                    f"and now {value}). Use the same one, or another store."
                )

    def shards(self) -> list[Path]:
        found = sorted(self.path.glob("shard-*.safetensors"))
        for number, shard in enumerate(found, 1):
            expected = self._shard(number)
            if shard != expected:
                raise UsageError(f"{expected} is missing. Restore it, or renumber the rest.")
        return found

    def append(self, rollouts: Sequence[Trajectory], number: int) -> None:
        """Write shard `number`, counted from 1."""
        shard, lines, tensors = self._shard(number), [], dict[str, Tensor]()
        for index, rollout in enumerate(rollouts):
            rollout = sealed(replace(rollout, name=f"{shard.stem}/{index}"))
            verify(rollout)
            assert rollout.record is not None
            lines.append(plain_fields(rollout) | {"digest": rollout.digest})
            tensors |= {f"{index}.{name}": x for name, x in rollout.record.tensors.items()}
        for picture in _pictures_of(rollouts):
            content = torch.frombuffer(bytearray(picture.content()), dtype=torch.uint8)
            tensors[f"{_PICTURE}.{picture.digest}"] = content
        _write(shard, tensors, lines)

    def outline(self, shard: Path) -> list[dict[str, Any]]:
        """Read each rollout's fields, without its tensors."""
        with _reading(shard), safetensors.safe_open(shard, "pt") as file:
            return json.loads(file.metadata()["json"])

    def read(self, shard: Path) -> list[Trajectory]:
        """Read a shard's rollouts, and verify each."""
        lines, rollouts = self.outline(shard), []
        with _reading(shard):
            owned: dict[int, dict[str, Tensor]] = {}
            tokens: dict[int, int] = {}  # of pictures, each by the number that JSON made of it
            for key, tensor in safetensors.torch.load_file(shard).items():
                owner, _, name = key.partition(".")
                if owner == _PICTURE:
                    token = read_picture(tensor.numpy().tobytes(), f"A picture in {shard}").token
                    tokens[token] = token
                else:
                    owned.setdefault(int(owner), {})[name] = tensor
            if len(owned) != len(lines):
                raise ValueError("it has tensors and fields for different rollouts")
            for index, line in enumerate(lines):
                record = SamplerRecord(**line["record"], tensors=owned[index])
                own: dict[str, Any] = {k: tuple(line[k]) for k in _TUPLES}
                own["earlier"] = tuple(Row(*map(tuple, row)) for row in line.get("earlier", ()))
                own = _with_tokens(own, tokens) if tokens else own
                own |= {"record": record, "name": f"{shard.stem}/{index}"}
                if line["name"] != own["name"]:
                    own["digest"] = ""  # renamed, moved or doubled
                rollouts.append(Trajectory(**line | own))
                verify(rollouts[-1])
        return rollouts

    def save_head(self, layer: OutputLayer) -> None:
        file = self._head(layer.fingerprint)
        if not file.exists():
            _write(file, layer.tensors, {"scale": layer.scale, "cap": layer.cap})

    def head(self, fingerprint: str, device: torch.device | str = "cpu") -> OutputLayer:
        """Load a saved output head, and check its fingerprint."""
        file = self._head(fingerprint)
        with _reading(file):
            tensors = {k: x.to(device) for k, x in safetensors.torch.load_file(file).items()}
            shape: Any = self.outline(file)
            layer = OutputLayer(tensors["weight"], tensors.get("bias"), **shape)
            if layer.fingerprint != fingerprint:
                raise ValueError("its fingerprint does not match")
        return layer

    def summary(self) -> dict[str, Any]:
        """Verify everything, a shard at a time, and count it."""
        kinds, endings, heads = Counter[str](), Counter[str](), set()
        tokens, total = 0, 0.0
        for rollout in (rollout for shard in self.shards() for rollout in self.read(shard)):
            assert rollout.record is not None and rollout.reward is not None
            kinds[rollout.record.kind] += 1
            endings[rollout.finish] += 1
            tokens, total = tokens + len(rollout.action_ids), total + rollout.reward
            if rollout.record.kind == "hidden":
                heads.add(rollout.record.head)
        for fingerprint in heads:
            self.head(fingerprint)
        size = sum(shard.stat().st_size for shard in self.shards())
        return {
            "shards": len(self.shards()),
            "rollouts": kinds.total(),
            "tokens": tokens,
            "bytes_per_token": size / tokens if tokens else None,
            "head_bytes": sum(self._head(fingerprint).stat().st_size for fingerprint in heads),
            "reward/mean": total / kinds.total() if tokens else None,
            "records": dict(kinds),
            "finish": dict(endings),
            **self.about,
        }

    def _shard(self, number: int) -> Path:
        return self.path / f"shard-{number:06d}.safetensors"

    def _head(self, fingerprint: str) -> Path:
        return self.path / f"head-{Path(fingerprint).name}.safetensors"


def _pictures_of(rollouts: Sequence[Trajectory]) -> list[Picture]:
    ids = {token for row in rows_of(rollouts) for token in row.prompt_ids + row.response_ids}
    return [token.picture for token in sorted(ids) if isinstance(token, PictureToken)]


def _with_tokens(fields: dict[str, Any], tokens: dict[int, int]) -> dict[str, Any]:
    """Give the ids in a rollout's fields their pictures back."""

    def restored(ids: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(tokens.get(token, token) for token in ids)

    earlier = tuple(Row(restored(x), restored(y), flags) for x, y, flags in fields["earlier"])
    last = {name: restored(fields[name]) for name in ("prompt_ids", "response_ids")}
    return fields | last | {"earlier": earlier}


def _write(path: Path, tensors: dict[str, Tensor], fields: object) -> None:
    whole = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    with atomic.building(path) as built:
        safetensors.torch.save_file(whole, built, {"json": json.dumps(fields)})
        atomic.publish(path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise UsageError(f"{path} is damaged ({error}). Restore it, or collect again.") from None
