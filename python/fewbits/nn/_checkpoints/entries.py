"""Reads the entries of a checkpoint's files."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from ..._tensor.files.shards import Shard


class Entries(Mapping[str, torch.Tensor]):
    """The entries of all the files, as one mapping that reads each when it is asked for."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.metadata: list[dict[str, str]] = []
        self._shard_of: dict[str, Shard] = {}
        self._last_read: Shard | None = None
        for path in files:
            try:
                shard = Shard(path)
            except ValueError as error:
                raise ValueError(f"{str(path)!r} cannot be read: {error}") from error
            self.metadata.append(shard.metadata)
            for name in shard.outlines:
                if (other := self._shard_of.setdefault(name, shard)) is not shard:
                    raise ValueError(
                        f"{name!r} is in both {other.path.name!r} and {path.name!r}: name the one "
                        "file that you mean"
                    )

    def outline(self, name: str) -> torch.Tensor:
        """Returns the entry on the meta device."""
        if name not in self._shard_of:
            raise ValueError(f"it lacks the tensor {name!r}")
        return self._shard_of[name].outlines[name]

    def __getitem__(self, name: str) -> torch.Tensor:
        shard = self._shard_of[name]
        # A checkpoint may have more shards than a process may have open files.
        if shard is not self._last_read:
            self.close()
            self._last_read = shard
        return shard.read(name)

    def close(self) -> None:
        if self._last_read is not None:
            self._last_read.close()

    def __contains__(self, name: object) -> bool:
        return name in self._shard_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._shard_of)

    def __len__(self) -> int:
        return len(self._shard_of)
