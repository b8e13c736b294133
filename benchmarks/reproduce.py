"""Run named recipes through the example scripts, and write the tables of docs/results.md from the result files.

The same command resumes. A run that has scored the test data is not scored again.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro
from recipes import CIFAR_10K, MNIST, ROWS, Row
from tables import RESULTS, write_page
from timing import hardware

import lvm

ROOT = Path(__file__).resolve().parents[1]
BRIEFLY = "--steps 3 --batch-size 4 --accumulate 1 --valid-size 4 --split valid --eval-size 4 --eval-samples 2"
STAND_INS = {"mnist": MNIST, "cifar10": CIFAR_10K}


@dataclass
class Settings:
    names: tyro.conf.Positional[tuple[str, ...]] = ()
    """Rows of benchmarks/recipes.py. By default all that need no GPU."""
    mode: Literal["test", "valid", "trial", "table"] = "test"
    """valid trains, and scores 2,000 validation images. trial takes 3 steps. Neither is recorded. table runs nothing."""
    data: Path = Path("data")
    """The folder of the data files."""
    runs: Path = Path("runs/reproduce")
    """Where the run folders go."""
    device: str = "auto"


def data_of(row: Row, settings: Settings) -> str:
    """Return the value of --data. A trial takes a local file in place of a download, if there is one."""
    stand_in = settings.data / Path(STAND_INS.get(row.data, row.data)).name
    if row.data.startswith("data/") or (settings.mode == "trial" and stand_in.is_file()):
        if not stand_in.is_file():
            sys.exit(f"error: {stand_in} is missing. docs/results.md describes the file, and --data names its folder.")
        return str(stand_in)
    return row.data


def call(command: str, row: Row, settings: Settings, folder: Path, more: str = "") -> None:
    script, *flags = f"{command} {more}".split()
    flags += ["--data", data_of(row, settings), "--device", settings.device, "--out", str(folder)]
    print(f"\npython {command} {more}", flush=True)
    if subprocess.run([sys.executable, ROOT / script, *flags], check=False).returncode:
        sys.exit(f"error: {script} failed in {folder}. No result was recorded for its row.")


def folder_of(name: str, command: str, settings: Settings) -> Path:
    """A changed command gets a new folder: a longer run that went on from a shorter one would have another schedule."""
    return settings.runs / f"{name}-{hashlib.sha256(command.encode()).hexdigest()[:8]}"


def scored(name: str, command: str, settings: Settings) -> dict[str, Any]:
    """Train and score unless that is done, and return the run's record."""
    folder = folder_of(name, command, settings)
    path = folder / "record.json"
    if not path.exists():
        call(command, ROWS[name], settings, folder)
        config, rows = lvm.training.read_config(folder), lvm.training.read_metrics(folder)
        curve = [(row["step"], row["valid/bound"]) for row in rows if "valid/bound" in row]
        record = {
            "command": command,
            "hardware": hardware(lvm.training.pick_device(settings.device)),
            "versions": config["versions"],
            "result": json.loads((folder / "result.json").read_bytes()),
            "validation_bound_by_step": dict(curve[:: -max(len(curve) // 10, 1)][::-1]),
        }
        lvm.training.write_json(path, record)
    return json.loads(path.read_bytes())


def reproduce(name: str, settings: Settings) -> None:
    row = ROWS[name]
    commands = {"runs": row.commands(), "baselines": row.commands(baseline=True)}
    if settings.mode == "trial":
        for first, *_ in filter(None, commands.values()):
            with tempfile.TemporaryDirectory() as folder:
                call(first, row, settings, Path(folder), BRIEFLY)
    elif settings.mode == "valid":
        for command in commands["runs"] + commands["baselines"]:
            call(command, row, settings, folder_of(name, command, settings), "--split valid --eval-size 2000")
    else:
        result: dict[str, Any] = {key: [scored(name, c, settings) for c in group] for key, group in commands.items()}
        if row.baseline and row.figure == "nll":  # both scored the same images, so their spread mostly cancels
            ours, other = (
                np.mean([np.load(folder_of(name, c, settings) / "scores.npy") for c in group], 0)
                for group in commands.values()
            )
            result["gain_stderr"] = (ours - other).std(ddof=1) / len(ours) ** 0.5
        lvm.training.write_json(RESULTS / f"{name}.json", result)
        write_page()


def main(settings: Settings) -> None:
    if unknown := [name for name in settings.names if name not in ROWS]:
        sys.exit(f"error: no row is named {', '.join(unknown)}. The rows are {', '.join(ROWS)}.")
    if settings.mode == "table":
        return write_page()
    names = settings.names or [name for name, row in ROWS.items() if not row.gpu]
    for name in names:  # so that a missing file shows now, and not after hours
        data_of(ROWS[name], settings)
    for name in names:
        reproduce(name, settings)


if __name__ == "__main__":
    lvm.experiment.launch(main, Settings)
