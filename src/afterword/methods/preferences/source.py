"""Preference pairs as a source of trajectories: each pair's chosen side, then its rejected."""

import logging
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean

from afterword._support.terminal import one_line
from afterword.chat.codec import Codec
from afterword.chat.messages import Chat
from afterword.chat.pictures.ids import PictureNumbers
from afterword.data.order import Order
from afterword.data.pairs import EQUAL, LeftOut, Pair, read_pairs
from afterword.data.table import read_data
from afterword.methods.preferences.encoding import Encoded, Side
from afterword.methods.preferences.settings import PairSettings
from afterword.training.method import Source, StepBatch, Workload
from afterword.trajectory import Row, Trajectory

log = logging.getLogger(__name__)

Encoder = Callable[[Sequence[Pair]], Iterator[Encoded]]


class PairFile:
    """A table's pairs, read and checked before any model is loaded."""

    def __init__(self, settings: PairSettings, role: str, with_margins: bool) -> None:
        table = read_data(settings.tables[role], role, settings.inputs)
        self.digest, self.left_out = table.digest(), LeftOut(table)
        self.has_pictures = table.has_pictures
        pairs = read_pairs(table, settings.inputs, settings.columns, self.left_out, with_margins)
        self.pairs = list(pairs)
        if not self.pairs:
            self.left_out.report()


def read_files(settings: PairSettings, with_margins: bool) -> dict[str, PairFile]:
    """Read `data`, and `eval_data` if it is given."""
    files = {role: PairFile(settings, role, with_margins) for role in settings.tables}
    if not any(isinstance(x.chosen.content, Chat) for file in files.values() for x in file.pairs):
        settings.refuse_if_set("chat_template_kwargs", "chats or --chat")
    return files


class EncodedPairs:
    """A file's pairs as ids, in arrays, so that they take little more memory than their tokens."""

    def __init__(self, file: PairFile, encoder: Encoder, truncate: str) -> None:
        self._sides: list[list[tuple[array[int], int, bytes]]] = []
        self._pictures = PictureNumbers()
        self._rows, self._margins, self.cut = array("q"), array("d"), 0
        for pair, (chosen, rejected, was_cut) in zip(file.pairs, encoder(file.pairs), strict=True):
            if chosen == rejected or not (chosen and rejected):
                cause = (
                    "the sides would be equal" if chosen == rejected else "a side would be empty"
                )
                once_cut = f"{cause} once cut, so raise max_length"
                file.left_out.add(pair.chosen.row, once_cut if was_cut else f"{EQUAL} as tokens")
                continue
            self._sides += [self._packed(chosen), self._packed(rejected)]
            self._rows.append(pair.chosen.row)
            self._margins.append(pair.margin)
            self.cut += was_cut
        file.pairs = []
        file.left_out.report()
        if self.cut:
            lost = "ending" if truncate == "right" else "start"
            name = file.left_out.name
            log.warning("%d pairs in %s were cut to max_length, at their %s.", self.cut, name, lost)

    def __len__(self) -> int:
        return len(self._rows)

    def checksum(self) -> str:
        """Return a checksum of every side's tokens, and of which are scored."""
        total = 0
        for ids, start, flags in (row for side in self._sides for row in side):
            total = zlib.crc32(b"%d %b%b" % (start, ids.tobytes(), flags), total)
        return str(total)

    def lengths(self) -> list[int]:
        """Return each pair's tokens, with its prompt once."""
        totals = [sum(len(ids) for ids, *_ in side) for side in self._sides]
        return [totals[i] + totals[i + 1] - self._sides[i][0][1] for i in range(0, len(totals), 2)]

    def actions(self) -> list[int]:
        """Return the tokens of each pair that are scored."""
        totals = [sum(flags.count(1) for *_, flags in side) for side in self._sides]
        return [totals[i] + totals[i + 1] for i in range(0, len(totals), 2)]

    def trajectories(self, indices: Iterable[int]) -> list[Trajectory]:
        """Return the sides of some pairs. `group` is the pair's index, and `reward` is 1 or -1."""
        return [self._trajectory(index, side) for index in indices for side in (0, 1)]

    def _trajectory(self, index: int, side: int) -> Trajectory:
        rows = []
        for packed, start, flags in self._sides[2 * index + side]:
            ids = tuple(self._pictures.unpacked(packed.tolist()))
            rows.append(Row(ids[:start], ids[start:], tuple(map(bool, flags))))
        *earlier, last = rows
        return Trajectory(
            **last._asdict(),
            earlier=tuple(earlier),
            reward=-1.0 if side else 1.0,
            group=index,
            row=self._rows[index],
            notes={"margin": self._margins[index]},
        )

    def _packed(self, side: Side) -> "list[tuple[array[int], int, bytes]]":
        pack = self._pictures.packed
        return [(array("i", pack(x + rest)), len(x), bytes(flags)) for x, rest, flags in side]


class PairSource(Source):
    """A source that encodes all pairs once, and serves them in batches."""

    def __init__(
        self, settings: PairSettings, files: dict[str, PairFile], encoder: Encoder, codec: Codec
    ) -> None:
        self.size = settings.run.prompts_per_step
        self.digests = {role: file.digest for role, file in files.items()}
        encoded = {k: EncodedPairs(x, encoder, settings.lengths.truncate) for k, x in files.items()}
        self.pairs, self.held_out = encoded["data"], encoded.get("eval_data")
        self.order = Order(len(self.pairs), settings.policy.seed, settings.run.shuffle)
        self.steps = settings.run.count_steps(len(self.pairs), self.size)
        self.workload = Workload(self.pairs.lengths(), self.size, actions=self.pairs.actions())
        passes = self.steps * self.size / len(self.pairs)
        self.description = (
            f"{self.steps} steps of {self.size} pairs: {passes:.2g} passes over "
            f"{len(self.pairs):,} pairs. {len(files['data'].left_out):,} more were left out.\n"
            f"The first pair: {_shown(self.pairs.trajectories([0]), codec)}"
        )

    def batch(self, step: int) -> StepBatch:
        sides = self.pairs.trajectories(self.order.take((step - 1) * self.size, self.size))
        lengths = [sum(len(row.response_ids) for row in x.rows) for x in sides]
        metrics = {"length/chosen": fmean(lengths[::2]), "length/rejected": fmean(lengths[1::2])}
        return StepBatch(sides, [], metrics | {"passes": step * self.size / len(self.pairs)})


def _shown(sides: list[Trajectory], codec: Codec) -> str:
    # What follows a row's last action is never read. A reward model's only action is a placeholder.
    replies = (x.response_ids[: -1 if sum(x.is_action) == 1 else None] for x in sides)
    chosen, rejected = (one_line(codec.decode(ids), 200) for ids in replies)
    return f"{one_line(codec.decode(sides[0].prompt_ids), 300)} ⟦{chosen}⟧ over ⟦{rejected}⟧"
