"""The wheel, a plugin and the notebooks, as users meet them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from support import QUICK, REPOSITORY, mark_slow, read_results

NOTEBOOKS = sorted((REPOSITORY / "notebooks").glob("*.ipynb"))


def install(source, target):
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", target]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, source], check=True, capture_output=True
    )


def test_the_wheel_holds_every_file_and_runs_outside_the_checkout(vrdzoo, tmp_path):
    for name in ("src", "conf"):
        shutil.copytree(
            REPOSITORY / name, f"source/{name}", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, "source")
    install("./source", "site")
    for source, installed in (("source/src/vrdzoo", "site/vrdzoo"), ("source/conf", "site/vrdzoo/conf")):
        assert [
            path for path in Path(source).rglob("*") if not (installed / path.relative_to(source)).exists()
        ] == []
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = subprocess.check_output(
        [sys.executable, "-c", "import vrdzoo; print(vrdzoo.__file__)"], env=environment
    )
    assert str(tmp_path / "site") in where.decode()
    assert "report.html" in vrdzoo.process(
        "benchmark", "models=[boxes]", "data.images=12", *QUICK, env=environment
    )


def test_the_plugins_of_the_docs(vrdzoo, tmp_path, monkeypatch):
    page = (REPOSITORY / "docs/plugins.md").read_text()
    Path("plugin").mkdir()
    for name, text in re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        Path("plugin", name).write_text(text)
    with Path("plugin/pyproject.toml").open("a") as file:
        file.write(re.findall(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    install("./plugin", "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    vrdzoo(
        "benchmark",
        "models=[bilinear]",
        "seeds=[0,1]",
        "bilinear.rank=3",
        "data.images=12",
        *QUICK,
        "output=out",
    )
    assert re.search(r"\| bilinear \| \S+ ± ", Path("out/report.md").read_text())
    vrdzoo("evaluate", "checkpoint=out/model=bilinear,seed=1/best.ckpt", "data.images=12", "output=again")
    assert read_results("again") == read_results("out/model=bilinear,seed=1")

    for split in ("train", "test"):
        rows = (f"{split}{n}.jpg,Cup,0,0,9,9,on,table,0,9,30,20\n" for n in range(3))
        Path(f"{split}.csv").write_text("".join(rows))
    vrdzoo("train", "model=frequency", "data=triplet_csv", "data.root=.", "output=csv")
    assert (read_results("csv")[0]["hits"], read_results("csv")[0]["total"]) == (3, 3)


@pytest.mark.parametrize("path", [NOTEBOOKS[0], *map(mark_slow, NOTEBOOKS[1:])], ids=lambda path: path.stem)
def test_notebooks_run_and_are_stored_without_outputs(path, tmp_path):
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    # The first code cell holds the sizes. Here they shrink; the pretrained weights stay real.
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    first.source += "\nIMAGES, EPOCHS = 9, 1"
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any({"image/png", "text/markdown"} & output.get("data", {}).keys() for output in outputs)
