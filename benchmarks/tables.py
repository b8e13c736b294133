"""The generated part of docs/results.md, from the files in benchmarks/results."""

import json
import math
import re
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from recipes import DATA_NAMES, ROWS, Row
from studies import all_studies

import lvm

RESULTS = Path(__file__).resolve().parent / "results"
PAGE = RESULTS.parents[1] / "docs" / "results.md"
LIKELIHOODS = ("nll", "bits_per_dim")
STUDIES = all_studies()
Record = dict[str, Any]


class Figure(NamedTuple):
    """How an entry of result.json is shown, and which way is better."""

    sign: int
    scale: int
    digits: int
    unit: str

    def show(self, value: float, stderr: float | None) -> str:
        error = "" if stderr is None else f" ± {self.scale * stderr:.{self.digits}f}"
        return f"{self.scale * value:.{self.digits}f}{error}{self.unit}"


PLAIN = Figure(1, 1, 3, "")
FIGURES = {
    "nll": Figure(-1, 1, 2, ""),
    "bits_per_dim": Figure(-1, 1, 3, " bits/dim"),
    "error": Figure(-1, 1, 4, ""),
    "beta_vae_metric": Figure(1, 100, 1, "%"),
}


def command_today(run: Record) -> str:
    """Return a run's command. One that had a file binarized by default now needs --levels 2 for the same data."""
    implied = run["result"].get("form") == "dynamically binarized" and "--levels" not in run["command"]
    return run["command"].replace(" --data data/", " --levels 2 --data data/") if implied else run["command"]


def read(name: str) -> Record | None:
    """Return a row's result, or None if it has none from its current commands."""
    path = RESULTS / f"{name}.json"
    if not path.exists():
        return None
    result = json.loads(path.read_bytes())
    ran = [command_today(run) for run in result["runs"] + result["baselines"]]
    current = ROWS[name].commands() + ROWS[name].commands(baseline=True) if name in ROWS else STUDIES[name].commands
    return result if ran == list(current) else None


def estimate(runs: list[Record], figure: str) -> tuple[float, float]:
    """Return the mean and its standard error: over seeds if there are several, and else over test images."""
    values, first = [run["result"][figure] for run in runs], runs[0]["result"]
    if len(values) > 1:
        return statistics.mean(values), statistics.stdev(values) / len(values) ** 0.5
    if figure == "bits_per_dim":
        return values[0], first["nll_stderr"] * values[0] / first["nll"]
    return values[0], first[f"{figure}_stderr"]


def in_words(row: Row, result: Record) -> str:
    """Return our figures for a row's cell."""
    figure, first = FIGURES[row.figure], result["runs"][0]["result"]
    value, stderr = estimate(result["runs"], row.figure)
    text = f"**{figure.show(value, stderr)}**"
    if row.baseline:
        other, other_stderr = estimate(result["baselines"], row.figure)
        gain, gain_stderr = figure.sign * (value - other), result.get("gain_stderr", math.hypot(stderr, other_stderr))
        text += f" against {figure.show(other, other_stderr)}: a gain of {figure.show(gain, gain_stderr)}"
    if row.shows_kl:
        text += f", with {sum(first['kl']):.1f} nats in the latents"
    for key, label in row.also.items():
        sides = filter(None, (result["runs"], result["baselines"]))
        shown = (PLAIN.show(*estimate(runs, key)) if runs[1:] else f"{runs[0]['result'][key]:.3g}" for runs in sides)
        text += f"; {label} {' against '.join(shown)}"
    return text


def table(header: str, rows: list[list[str]]) -> str:
    lines = [header.split(" | "), ["---"] * len(header.split(" | ")), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def study_sections() -> dict[str, str]:
    """Return the table of the studies, and a section for each."""
    lines, text = [], ""
    for name, study in STUDIES.items():
        runs = (read(name) or {"runs": []})["runs"]
        results = [run["result"] for run in runs]
        lines.append(
            [f"[{study.title}](#{name})", study.data, study.ours(results) if runs else "not run", study.beside]
        )
        commands = "".join(f"python {command}\n" for command in study.commands)
        text += f"\n### {name}\n\n{study.method}\n\n```sh\n{commands}```\n"
        if runs:
            text += f"\n{study.details(results).strip()}\n" if study.details else ""
            minutes = " + ".join(f"{run['cpu_seconds'] / 60:.1f}" for run in runs)
            hardware = " and ".join(dict.fromkeys(machine for run in runs for machine in run["hardware"]))
            text += f"\nThe commands took {minutes} minutes of CPU time ({hardware}).\n"
    return {"studies": table("Row | Data | Ours | Beside", lines), "methods": text.lstrip()}


def sections() -> dict[str, str]:
    """Return the text of each generated section of the page."""
    laptop, gpu, recipes = [], [], ""
    for name, row in ROWS.items():
        result, link = read(name), f"[{row.title}](#{name})"
        ours = in_words(row, result) if result else "not run"
        (gpu if row.gpu else laptop).append([link, DATA_NAMES[row.data], ours, row.paper])
        commands = "".join(f"python {group[0]}\n" for group in (row.commands(), row.commands(baseline=True)) if group)
        recipes += f"\n### {name}\n\n{row.differs}\n\n```sh\n{commands}```\n"
        if result:
            runs = result["runs"] + result["baselines"]
            minutes = " + ".join(f"{run['result']['train_seconds'] / 60:.1f}" for run in runs)
            first, seeds = runs[0]["result"], ", ".join(map(str, row.seeds))
            method = ""
            if row.figure in LIKELIHOODS:
                scoring = " + ".join(f"{run['result']['score_seconds'] / 60:.1f}" for run in runs)
                method = f", {first['method']}, in {scoring} minutes"
            count = first.get("factor_examples", first["test_examples"])
            hardware = " and ".join(dict.fromkeys(machine for run in runs for machine in run["hardware"]))
            cells = [seeds, minutes, f"{count:,} test images{method}", hardware]
            if all("cpu_seconds" in run for run in runs):  # a run that was resumed has none
                used = " + ".join(f"{run['cpu_seconds'] / 60:.1f}" for run in runs)
                cells[-1] += f", {used} minutes of CPU time in all"
            recipes += "\n" + table("Seed | Minutes of training | Evaluated on | Hardware", [cells])
    return study_sections() | {
        "laptop": table("Row | Data | Ours | Paper", laptop),
        "gpu": table("Row | Data | Ours | Paper", gpu),
        "recipes": recipes.lstrip(),
    }


def page() -> str:
    """Return the page with the text between each <!-- NAME --> and its <!-- end --> written anew."""
    text = sections()
    between = r"<!-- (?!end)(\w+) -->\n.*?<!-- end -->"
    return re.sub(
        between, lambda m: f"<!-- {m[1]} -->\n\n{text[m[1]]}\n<!-- end -->", PAGE.read_text("utf-8"), flags=re.S
    )


def write_page() -> None:
    lvm.training.write_atomically(PAGE, page())
