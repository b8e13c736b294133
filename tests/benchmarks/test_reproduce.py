"""The recipes are commands that the examples take, and the results page says what the result files say."""

import json
from dataclasses import replace

import numpy as np
import pytest
import recipes
import reproduce
import tables
from commands import parse
from recipes import ROWS, Row
from studies import Study

import lvm
from lvm.runs.serialization import jsonable


@pytest.mark.parametrize("name", ROWS)
def test_a_recipe_is_a_command_that_scores_the_whole_test_set(name):
    row = ROWS[name]
    for command in row.commands() + row.commands(baseline=True):
        settings = parse(command)
        assert settings.split == "test" and (settings.eval_size is None or row.figure == "beta_vae_metric")
        assert settings.eval_samples == 5000 or not row.command.startswith(("vae", "iwae", "vamp"))


@pytest.mark.parametrize("name", [name for name in ROWS if tables.read(name)])
def test_no_default_has_changed_under_a_result(name):
    result = tables.read(name)
    for run in result["runs"] + result["baselines"]:
        assert run["flags"].items() <= jsonable(vars(parse(run["command"]))).items()


def test_the_page_is_what_the_result_files_give():
    assert tables.page() == tables.PAGE.read_text("utf-8"), "Run benchmarks/reproduce.py --mode table."
    assert [path.stem for path in tables.RESULTS.glob("*.json") if tables.read(path.stem) is None] == []


def test_cpu_time_is_left_out_of_a_row_whose_later_run_was_resumed(monkeypatch):
    result = tables.read("iaf")
    for run in result["runs"] + result["baselines"]:
        run["cpu_seconds"] = 60.0
    monkeypatch.setattr(tables, "read", {"iaf": result}.get)
    assert "1.0 + 1.0 minutes of CPU time" in tables.sections()["recipes"]
    del result["baselines"][0]["cpu_seconds"]
    assert "CPU time in all" not in tables.sections()["recipes"]


def runs(figure, *values, **more):
    return [
        {"result": {"nll": 100, "nll_stderr": 0.25, figure: value, f"{figure}_stderr": 0.25, **more}}
        for value in values
    ]


ROW = Row("Title", "sprites", "vae.py", paper="1", differs="")


@pytest.mark.parametrize(
    ("changes", "ours", "other", "text"),
    [
        ({}, [87.5], [], "**87.50 ± 0.25**"),
        ({"baseline": "x"}, [86], [88], "against 88.00 ± 0.25: a gain of 2.00 ± 0.35"),
        ({"baseline": "x"}, [88], [86], "a gain of -2.00"),
        ({"figure": "bits_per_dim"}, [2.0], [], "**2.000 ± 0.005 bits/dim**"),
        ({"also": {"nll": "again"}}, [80], [], "; again 80"),
        ({"also": {"nll": "again"}, "baseline": "-"}, [80, 82], [90, 94], "81.000 ± 1.000 against 92.000 ± 2.000"),
        ({"shows_kl": True}, [80], [], "with 1.5 nats"),
        ({"figure": "beta_vae_metric"}, [0.8, 1.0], [], "**90.0 ± 10.0%**"),
        ({"figure": "beta_vae_metric", "baseline": "x"}, [0.9], [0.8], "a gain of 10.0"),
    ],
)
def test_a_row_shows_its_figures_with_their_errors(changes, ours, other, text):
    row = replace(ROW, **changes)
    result = {"runs": runs(row.figure, *ours, kl=[1.0, 0.5]), "baselines": runs(row.figure, *other)}
    assert text in tables.in_words(row, result)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """One small row with a baseline, and files of its own."""
    np.savez(tmp_path / "mnist.npz", x=np.random.default_rng(0).integers(256, size=(80, 5, 5), dtype=np.uint8))
    row = Row("Tiny", recipes.MNIST, "vae.py --steps 2 --eval-samples 2", "1", "", "--latents 1")
    for module in (reproduce, tables):
        monkeypatch.setattr(module, "ROWS", {"tiny": row})
        monkeypatch.setattr(module, "RESULTS", tmp_path / "results")
        monkeypatch.setattr(module, "STUDIES", {})
    monkeypatch.setattr(tables, "PAGE", tmp_path / "results.md")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    tables.PAGE.write_text("Before\n<!-- laptop -->\nold\n<!-- end -->\n<!-- recipes -->\n<!-- end -->\nAfter\n")
    return reproduce.Settings(data=tmp_path, runs=tmp_path / "runs", device="cpu")


def test_a_row_is_run_once_and_is_void_once_its_recipe_changes(project, monkeypatch):
    reproduce.main(project)
    page, result = tables.PAGE.read_text("utf-8"), json.loads((tables.RESULTS / "tiny.json").read_bytes())
    ours, other = (np.load(path) for path in sorted(project.runs.glob("*/scores.npy")))
    assert result["gain_stderr"] == pytest.approx(np.std(ours - other, ddof=1) / 8**0.5)
    assert f"{-ours.mean():.2f}" in page and f"{-other.mean():.2f}" in page and "a gain of" in page
    assert page.startswith("Before") and page.endswith("After\n") and "old" not in page and "8 test images" in page

    reproduce.main(replace(project, mode="valid"))
    assert len(list(project.runs.glob("*/result-valid.json"))) == 2
    monkeypatch.setattr(reproduce, "call", lambda *arguments: pytest.fail("scored again"))
    reproduce.main(project)
    assert tables.PAGE.read_text("utf-8") == page

    np.savez(project.data / "mnist.npz", x=np.zeros((80, 5, 5), np.uint8))
    with pytest.raises(pytest.fail.Exception, match="scored again"):
        reproduce.main(project)

    tables.ROWS["tiny"] = replace(tables.ROWS["tiny"], command="vae.py --steps 3 --eval-samples 2")
    reproduce.main(replace(project, mode="table"))
    assert "not run" in tables.PAGE.read_text("utf-8")


def test_bad_requests_name_their_cause_and_record_nothing(project):
    with pytest.raises(SystemExit, match=r"no row is named huge\. The rows are tiny"):
        reproduce.main(replace(project, names=("huge",)))
    with pytest.raises(SystemExit, match=r"mnist\.npz is missing"):
        reproduce.main(replace(project, data=project.runs))
    assert not tables.RESULTS.exists() and not project.runs.exists()


def test_a_study_names_the_folder_of_a_row_which_is_run_first(project, monkeypatch):
    calls = []
    monkeypatch.setattr(reproduce, "scored", lambda *arguments: calls.append(arguments[:2]))
    (command,) = reproduce.ROWS["tiny"].commands()
    assert reproduce.located("runs/tiny", project) == str(reproduce.folder_of("tiny", command, project))
    assert reproduce.located("runs/other", project) == "runs/other" and calls == [("tiny", command)]


def test_a_study_is_run_again_once_the_row_that_it_reads_has_changed(project, monkeypatch):
    def run_script(script, flags, folder):
        lvm.training.write_json(folder / "result.json", {"read": flags[0]})

    monkeypatch.setattr(reproduce, "scored", lambda *arguments: None)
    monkeypatch.setattr(reproduce, "run_script", run_script)
    first = reproduce.study_record("size", "read.py runs/tiny", project)
    reproduce.ROWS["tiny"] = replace(reproduce.ROWS["tiny"], command="vae.py --steps 3")
    assert reproduce.study_record("size", "read.py runs/tiny", project)["result"] != first["result"]


def test_a_study_is_run_once_and_worded_from_its_results(project, monkeypatch):
    script = project.data / "count.py"
    script.write_text(
        "import json, os, pathlib, sys\n"
        "out = pathlib.Path(sys.argv[3]); out.mkdir(parents=True)\n"
        "(out / 'result.json').write_text(json.dumps({'bytes': os.path.getsize(sys.argv[1])}))\n"
    )
    study = Study("Size", "digits", (f"{script} data/mnist.npz",), lambda found: f"{found[0]['bytes']} B", "1", "How.")
    for module in (reproduce, tables):
        monkeypatch.setattr(module, "STUDIES", {"size": study})
    tables.PAGE.write_text("<!-- studies -->\n<!-- end -->\n<!-- methods -->\n<!-- end -->\n")
    for _ in range(2):  # a second run of the script would fail, since its folder exists
        reproduce.main(replace(project, names=("size",)))
        assert f"| {(project.data / 'mnist.npz').stat().st_size} B |" in tables.PAGE.read_text("utf-8")
