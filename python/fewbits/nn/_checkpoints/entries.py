"""The entries of several safetensors files, each read only when it is asked for.

They are read and not mapped: a mapping as large as the file may be refused, and its pages would
count against the process.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..._files import container


class Entries(Mapping[str, torch.Tensor]):
    def __init__(self, files: Sequence[Path]) -> None:
        self.metadata: list[dict[str, Any]] = []
        self._places: dict[str, tuple[Path, container.Place]] = {}
        for path in files:
            try:
                if path.exists() and not path.is_file():
                    raise ValueError("it is not an ordinary file")
                with path.open("rb") as file:
                    places, metadata = container.read_header(file)
            except ValueError as error:
                raise ValueError(f"{str(path)!r} cannot be read: {error}") from error
            self.metadata.append(metadata)
            for name, place in places.items():
                if name in self._places:
                    raise ValueError(
                        f"{name!r} is in both {self._places[name][0].name!r} and {path.name!r}: "
                        "name the one file that you mean"
                    )
                self._places[name] = path.absolute(), place

    def outline(self, name: str) -> torch.Tensor:
        if name not in self._places:
            raise ValueError(f"it lacks the tensor {name!r}")
        _, place = self._places[name]
        return torch.empty(place.shape, dtype=place.dtype, device="meta")

    def __getitem__(self, name: str) -> torch.Tensor:
        path, place = self._places[name]
        data = torch.empty(self.outline(name).nbytes, dtype=torch.uint8, device="cpu")
        if not len(data):
            return torch.empty(place.shape, dtype=place.dtype, device="cpu")
        with path.open("rb") as file:
            file.seek(place.start)
            if file.readinto(data.numpy().data) != len(data):
                raise ValueError(f"{str(path)!r} was cut short while {name!r} was being read")
        return data.view(place.dtype).view(place.shape)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
