"""The flags and the output of the examples that train on no images."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lvm import plot
from lvm.training import write_json


@dataclass
class ToySettings:
    """The flags of every example that trains on no images."""

    out: Path | None = None
    """Where to write the pictures and result.json. By default runs/<example>-<seed>."""
    seed: int = 0


class Toy:
    """Seeds torch and checks the folder, which may hold no results but an earlier run's of this same example."""

    def __init__(self, name: str, settings: ToySettings) -> None:
        self.header = {"example": name, "seed": settings.seed}
        self.folder = (settings.out or Path("runs", f"{name}-{settings.seed}")).expanduser()
        if self.folder.exists() and not self.folder.is_dir():
            raise SystemExit(f"error: --out must be a folder, but {self.folder} is a file.")
        found = sorted(path.name for pattern in ("result.json", "*.png") for path in self.folder.glob(pattern))
        if found and not self._wrote_before():
            raise SystemExit(
                f"error: {self.folder} is not a run of {name} with seed {settings.seed}, and a run could overwrite its "
                f"{', '.join(found[:4])}. Use another folder."
            )
        torch.manual_seed(settings.seed)

    def report(self, result: dict[str, Any], **pictures: Any) -> None:
        """Write result.json, and each figure or image as a PNG of its name."""
        write_json(self.folder / "result.json", self.header | result)
        for name, picture in pictures.items():
            plot.save(picture, self.folder / f"{name}.png")
        print(f"Pictures and results are in {self.folder}")

    def _wrote_before(self) -> bool:
        try:
            old = json.loads((self.folder / "result.json").read_bytes())
        except (OSError, ValueError):
            return False
        return isinstance(old, dict) and self.header.items() <= old.items()
