"""`vrdzoo report`: grouping of runs, the tables, the plots and the document formats."""

import csv
import json
import re
import shutil
import statistics
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import QUICK, REPOSITORY, build_scene, find_metric, read_record, read_results, write_lines

from vrdzoo.errors import InputError
from vrdzoo.report import plots
from vrdzoo.report.bootstrap import compute_confidence_interval
from vrdzoo.report.canvas import create_figure
from vrdzoo.report.escaping import escape_for_latex, escape_for_markdown
from vrdzoo.workflows.report import report
from vrdzoo.workflows.train import train

# Each is markup in HTML, a spreadsheet, LaTeX or Matplotlib's mathtext.
MARKUP_LABELS = ("<b>", "=1+1", "50%_x", "$a$", r"$\nosuchcommand$")


class ParsedPage(HTMLParser):
    """The tag names, text and URLs of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.links = []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, text):
        self.text += text


def read_table(title_prefix):
    """Return the rows, as dicts, of the first table in out/report.md whose title has this prefix."""
    text_after_title = Path("out/report.md").read_text().split(f"### {title_prefix}")[1]
    lines = text_after_title.split("\n\n")[1].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def read_csv_rows():
    with Path("out/results.csv").open() as file:
        return list(csv.DictReader(file))


def parse_interval(row):
    lower, upper = row["95% CI"].split(" to ")
    return float(lower), float(upper)


def format_mean_and_std(values):
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f}"


def score_predictions(vrdzoo, name, correct_count):
    """Score predictions that are correct for the first `correct_count` of 100 single-relation images."""
    predicates = ["on" if index < correct_count else "near" for index in range(100)]
    scenes = [build_scene(index, [(0, predicate, 1, 0.9)]) for index, predicate in enumerate(predicates)]
    write_lines(f"{name}.jsonl", scenes)
    vrdzoo("score", f"predictions={name}.jsonl", "data=jsonl", "data.root=data", "k=1", f"output=out/{name}")


def update_json(path, **fields):
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | fields))


def set_limit(run_directory, limit):
    """Mark a run's metrics as computed on a subset of the split."""
    results = [metric | {"limit": limit} for metric in read_results(run_directory)]
    update_json(run_directory / "metrics.json", results=results)


def remove_metric(run_directory, metric_name):
    results = [metric for metric in read_results(run_directory) if metric["metric"] != metric_name]
    update_json(run_directory / "metrics.json", results=results)


def build_schedule(steps=10, batch_size=8):
    return {"epochs": 1, "steps": steps, "batch_size": batch_size, "warmup_steps": 0}


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("boxes") / "run"
    model = {"name": "boxes", "epochs": 1}
    train(model, {"name": "shapes", "images": 24}, run_directory, protocols=["predicate"])
    return run_directory


@pytest.fixture
def copy_run(trained_run):
    """Return a function that copies the trained run to out/`name` and modifies the copy.

    `settings` overrides dotted keys of config.yaml, `metric_values` overrides values in metrics.json by
    metric, and `record_fields` are added to run.json.
    """

    def copy_and_modify(name, settings=(), metric_values=(), **record_fields):
        run_directory = shutil.copytree(trained_run, Path("out", name))
        config_path = run_directory / "config.yaml"
        config = yaml.safe_load(config_path.read_text())
        for dotted_key, value in dict(settings).items():
            group, _, key = dotted_key.rpartition(".")
            if group:
                config[group] = (config[group] or {}) | {key: value}
            else:
                config[key] = value
        config_path.write_text(yaml.safe_dump(config))
        update_json(run_directory / "run.json", **record_fields)

        results = read_results(run_directory)
        for metric in results:
            metric["value"] = dict(metric_values).get(metric["metric"], metric["value"])
        update_json(run_directory / "metrics.json", results=results)
        remove_metric(run_directory, "f1")  # The report recomputes it from the new recalls.
        return run_directory

    return copy_and_modify


def test_sweep_report_has_means_deviations_ablations_and_plots(vrdzoo):
    sweep = ("-m", "model=boxes", "model.width=4,16", "seed=0,1,2")
    vrdzoo("train", *sweep, "data.images=24", *QUICK, "output=out")
    vrdzoo("train", "model=frequency", "data.images=24", "output=out/baseline")
    vrdzoo("report", "runs=out")

    run_directories = [f"out/model.width=4,seed={seed}" for seed in range(3)]
    expected_recall = format_mean_and_std([find_metric(path)["value"] for path in run_directories])
    recalls = {row["Model"]: list(row.values())[2].strip("*") for row in read_table("Results")}
    assert recalls["boxes (width=4)"] == expected_recall

    val_scores = [read_record(path)["history"][0]["val_score"] for path in run_directories]
    (ablation_row,) = [row for row in read_table("Ablation") if row["model.width"] == "4"]
    assert list(ablation_row.values()) == ["boxes", "4", format_mean_and_std(val_scores), expected_recall]
    assert read_table("Ablation")[-1]["Model"] == "frequency"

    page = ParsedPage("out/report.html")
    for title in ("Recall against K", "By predicate", "Confusion matrices", "Learning curves"):
        assert title in page.text
    assert "Validation score against each setting: boxes" in page.text
    assert "Accuracy against latency" in page.text
    assert "Where the models disagree" in page.text
    assert "quoted" not in page.text
    assert all(link.startswith("data:") for link in page.links)


def test_bootstrap_is_paired(vrdzoo):
    write_lines("data/test.jsonl", [build_scene(index) for index in range(100)])
    for name, correct_count in (("a", 60), ("b", 50), ("c", 49)):
        score_predictions(vrdzoo, name, correct_count)
    vrdzoo("report", "runs=out")
    rows = {(row["Model"][0], row["Compared with"][0]): row for row in read_table("Differences")}
    # a beats b on 10 of 100 images: 10 ± 1.96 * sqrt(100 * 0.1 * 0.9). An unpaired interval would be ± 14.
    assert parse_interval(rows["a", "b"]) == pytest.approx((4.1, 15.9), abs=1.1)
    assert rows["a", "b"]["Significant"] == "yes"
    assert rows["b", "c"]["Significant"] == "no"


def test_runs_on_different_data_get_separate_sections(vrdzoo):
    vrdzoo("train", "-m", "model=frequency", "data.images=12,24", "split=val,test", "output=out")
    vrdzoo("report", "runs=out")
    assert len(re.findall(r"^## shapes", Path("out/report.md").read_text(), re.MULTILINE)) == 4


@pytest.mark.parametrize(("dataset_directory", "is_quoted"), [("vrd", True), ("vrd-800", False)])
def test_papers_are_quoted_only_on_the_official_test_split(vrdzoo, shared, dataset_directory, is_quoted):
    data = ("data=vrd", f"data.root={shared}/data/{dataset_directory}", "data.val_fraction=0")
    vrdzoo("train", "model=frequency", *data, "output=out")
    vrdzoo("report", "runs=out")
    markdown = Path("out/report.md").read_text()
    assert ("| LPGA (quoted) | 56.60 |" in markdown) == is_quoted
    assert "55.55" not in markdown  # RVL-BERT's published value uses a different protocol.
    if is_quoted:
        # 52.3 comes from an independently computed frequency table.
        assert find_metric("out")["value"] == pytest.approx(52.3, abs=0.15)
        set_limit(Path("out"), "955 of 1000 images")
        vrdzoo("report", "runs=out")
        assert "quoted" not in Path("out/report.md").read_text()


def test_user_text_is_escaped_in_every_format(vrdzoo):
    scenes = [
        build_scene(f"<b>{index}", [(0, predicate, 1)], labels=MARKUP_LABELS)
        for index, predicate in enumerate(MARKUP_LABELS * 2)
    ]
    for split in ("train", "test"):
        write_lines(f"data/{split}.jsonl", [scene | {"id": scene["id"] + split} for scene in scenes])
    for seed, label in enumerate(MARKUP_LABELS):
        arguments = ("data=jsonl", "data.root=data", f"seed={seed}", "model.lr=0")
        vrdzoo("train", "model=boxes", *arguments, *QUICK, f"label={label}", f"output=out/{seed}")
    vrdzoo("report", "runs=out")
    # Its plots would raise if they parsed the labels as mathtext.
    vrdzoo("inspect", "data=jsonl", "data.root=data", "pixels=false")

    page = ParsedPage("out/report.html")
    assert "b" not in page.tags
    assert all(label in page.text for label in MARKUP_LABELS)
    assert {row["variant"] for row in read_csv_rows()} == {*MARKUP_LABELS, "'=1+1"} - {"=1+1"}
    assert r"50\%\_x" in Path("out/report.tex").read_text()
    assert "<b>" not in Path("out/report.md").read_text()


def test_markdown_and_latex_escaping():
    assert escape_for_markdown("a|b <b> $a$ _x_ rvl_bert") == r"a\|b &lt;b&gt; \$a\$ \_x\_ rvl_bert"
    assert escape_for_latex(r"\x{$a$}&<") == r"\textbackslash{}x\{\$a\$\}\&\textless{}"
    assert escape_for_latex("ée\u0301 ß 猫") == r"\'{e}\'{e} ß (U+732B)"


def test_files_not_written_by_vrdzoo_are_not_overwritten(vrdzoo):
    vrdzoo("train", "model=frequency", "data.images=12", "output=out")
    Path("out/results.csv").write_text("user content")
    assert "results.csv" in vrdzoo.get_error("report", "runs=out")
    assert Path("out/results.csv").read_text() == "user content"


def test_main_table_merges_equal_cutoffs_and_bolds_the_best_means(vrdzoo, copy_run):
    copy_run("a0", {"label": "a"}, {"recall": 60, "mean_recall": 20})
    copy_run("a1", {"label": "a", "seed": 1}, {"recall": 40, "mean_recall": 10})
    copy_run("b", {"label": "b"}, {"recall": 50.001, "mean_recall": 30})
    columns = "[recall@50,recall@100,mR@20,f1,latency_ms]"
    vrdzoo("report", "runs=out", f"columns={columns}")
    assert Path("out/report.md").read_text().count("### Results") == 1
    row_a, row_b = read_table("Results")
    assert list(row_a) == ["Model", "Seeds", "R@50/100, k=1", "mR@20, k=1", "F1@50, k=1", "Latency (ms)"]
    # F1 is 2 * 60 * 20 / 80 = 30 and 2 * 40 * 10 / 50 = 16 for a's seeds, and 37.5 for b.
    assert list(row_a.values())[2:5] == ["**50.00 ± 14.14**", "15.00 ± 7.07", "23.00 ± 9.90"]
    assert list(row_b.values())[2:5] == ["**50.00**", "**30.00**", "**37.50**"]
    assert "<td><strong>37.50</strong></td>" in Path("out/report.html").read_text()
    assert r"\textbf{37.50}" in Path("out/report.tex").read_text()

    run_directory = copy_run("c", {"label": "c"}, {"recall": 70})
    results = [x | {"value": 80} if x["top"] == 100 else x for x in read_results(run_directory)]
    update_json(run_directory / "metrics.json", results=results)
    vrdzoo("report", "runs=out", f"columns={columns}")
    assert list(read_table("Results")[0])[2:4] == ["R@50, k=1", "R@100, k=1"]


def test_main_table_groups_the_columns_of_several_protocols(vrdzoo):
    vrdzoo("train", "model=frequency", "data.images=12", "protocols=[predicate,predcls]", "k=1", "output=out")
    vrdzoo("report", "runs=out", "columns=[recall,mean_ap,predcls/recall]")
    assert list(read_table("Results")[0])[1:] == [
        "predicate R@50, k=1",
        "predicate mean AP",
        "predcls R@50, k=1",
    ]
    assert '<th colspan="2">predicate</th>' in Path("out/report.html").read_text()
    latex = Path("out/report.tex").read_text()
    assert r"\multicolumn{2}{c}{predicate}" in latex
    assert r"\cmidrule(lr){2-3}" in latex


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("metric=precision", "metric=precision is not a metric name"),
        ("metric=sgdet/recall", "metric=sgdet/recall: no run has that metric"),
        ("columns=[latency]", "It also takes parameters"),
        ("compare=[boxes,lpga]", "no table has both rows"),
        ("compare=[boxes]", "compare"),
    ],
)
def test_an_invalid_report_setting_is_named(vrdzoo, copy_run, setting, expected_message):
    copy_run("run")
    assert expected_message in vrdzoo.get_error("report", "runs=out", setting)
    assert not Path("out/report.html").exists()


def test_benchmark_rejects_a_bad_metric_before_it_trains(vrdzoo):
    assert "metric=typo" in vrdzoo.get_error("benchmark", "models=[boxes]", "metric=typo", "output=out")
    assert not Path("out").exists()


def test_the_tested_metric_is_the_monitor_unless_one_is_named(vrdzoo, copy_run):
    for width, mean_ap in ((4, 58.5), (8, 69.5)):
        copy_run(str(width), {"model.width": width}, {"mean_ap": mean_ap}, monitor="predicate/mean_ap")
    report("out")
    assert read_table("Effects: boxes, predicate mean AP")[0]["Gain"] == "11.00"
    report("out", metric=["mR@100", "recall"])
    assert read_table("Effects: boxes, predicate mR@100, k=1")[0]["95% CI"] == "0.00 to 0.00"
    assert read_table("Differences: predicate R@50, k=1")[0]["Significant"] == "no"

    Path("out/4/bootstrap.npz").unlink()  # as in a run of release 0.2.0
    report("out")
    assert list(read_table("Effects")[0].values())[-3:] == ["11.00", "", ""]
    Path("out/4/bootstrap.npz").write_text("damaged")
    with pytest.raises(InputError, match=r"bootstrap\.npz is damaged"):
        report("out")


def test_mean_ap_shows_an_effect_that_recall_misses(vrdzoo):
    """Both models always answer "on", but only one gives "near" its highest scores on the right pairs."""
    is_near = [index % 4 == 0 for index in range(100)]
    scenes = [build_scene(index, [(0, "near" if near else "on", 1)]) for index, near in enumerate(is_near)]
    write_lines("data/test.jsonl", scenes)
    rng = np.random.default_rng(0)
    for name, signal in (("informed", 0.2), ("blind", 0)):
        relations = [
            [(0, "on", 1, 0.9), (0, "near", 1, signal * near + rng.uniform(0, 0.2))] for near in is_near
        ]
        write_lines(f"{name}.jsonl", [build_scene(index, rows) for index, rows in enumerate(relations)])
        vrdzoo("score", f"predictions={name}.jsonl", "data=jsonl", "data.root=data", f"output=out/{name}")
    vrdzoo("report", "runs=out", "metric=[recall,mean_ap]", "compare=[2,blind.jsonl]")
    assert read_table("Differences: predicate R@50")[0]["Significant"] == "no"
    lower, upper = parse_interval(read_table("Differences: predicate mean AP")[0])
    assert 25 < lower < 37.5 < upper < 45  # the AP of "near" rises from about 25 to 100
    assert "Differences by predicate: informed.jsonl minus blind.jsonl" in ParsedPage("out/report.html").text
    assert "## data, test split" in Path("out/report.md").read_text()  # the directory, and not "jsonl"


def test_rows_follow_the_papers_order_and_then_their_numbers(vrdzoo, copy_run):
    labels = ["Basic", "+S", "+S+M", "lpga_baseline", "Channel attention", "LR", "Final", "size 4", "size 16"]
    for index, label in enumerate(sorted(labels)):
        copy_run(str(index), {"label": label})
    report("out")
    assert [row["Model"] for row in read_table("Results")] == labels


def test_a_sweep_runs_each_distinct_job_once(vrdzoo):
    sweep = ("-m", "model=boxes,frequency", "boxes.width=4,8", "frequency.epochs=1,2")
    vrdzoo("train", *sweep, "data.images=12", *QUICK, "output=out")
    assert {path.parent.name for path in Path("out").glob("*/metrics.json")} == {
        *("model=boxes,boxes.width=4", "model=boxes,boxes.width=8"),
        *("model=frequency,frequency.epochs=1", "model=frequency,frequency.epochs=2"),
    }
    log_text = Path("out/model=boxes,boxes.width=4/vrdzoo.log").read_text()
    assert re.search(r"Epoch 1: .*validation \w+/recall@50/k=1 \d", log_text)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_latex_tables_compile(vrdzoo, copy_run, packages):
    for index, label in enumerate((" ".join(MARKUP_LABELS), "[a]_%&#~^ ± éñçőą ß", "*猫 🙂 \x7f")):
        copy_run(str(index), {"label": label})
    vrdzoo("report", "runs=out")
    preamble = rf"\documentclass{{article}}\usepackage{{{packages}}}"
    Path("paper.tex").write_text(preamble + r"\begin{document}\input{out/report}\end{document}")
    command = ["pdflatex", "-interaction=nonstopmode", "paper"]
    process = subprocess.run(command, capture_output=True, timeout=60)
    assert process.returncode == 0, process.stdout
    if "graphicx" in packages:
        assert b"Overfull" not in process.stdout


def test_runs_with_different_schedules_get_separate_rows(vrdzoo, copy_run):
    copy_run("0", schedule=build_schedule(), precision="32-true")
    copy_run("1", {"seed": 1}, schedule=build_schedule(steps=7), precision="32-true")
    assert "Schedules" not in vrdzoo("report", "runs=out")

    copy_run("2", {"seed": 2}, schedule=build_schedule(batch_size=16), precision="32-true")
    copy_run("3", {"seed": 3}, schedule=build_schedule(), precision="bf16-mixed")
    copy_run("4", {"seed": 4}, schedule=build_schedule(), precision="32-true", continued=[12])
    assert "differ in steps, global batch size, precision" in vrdzoo("report", "runs=out")
    assert {row["Model"]: list(row.values())[2:] for row in read_table("Schedules")} == {
        "boxes (batch size=8, precision=32-true)": ["7 to 10", "8", "32-true"],
        "boxes (batch size=16, precision=32-true)": ["10", "16", "32-true"],
        "boxes (batch size=8, precision=bf16-mixed)": ["10", "8", "bf16-mixed"],
        "boxes (batch size=8, precision=32-true, continued after epoch 12)": ["10", "8", "32-true"],
    }


def test_variant_name_formats_a_target_config_as_a_constructor_call(vrdzoo, copy_run):
    callbacks = [{"_target_": "pytorch_lightning.callbacks.EarlyStopping", "patience": 3}]
    copy_run("0", schedule=build_schedule())
    copy_run("1", {"trainer.callbacks": callbacks}, schedule=build_schedule(batch_size=16))
    assert "boxes (trainer.callbacks=[EarlyStopping(patience=3)])" in vrdzoo("report", "runs=out")


def test_limit_appears_in_the_section_title_and_the_csv(vrdzoo, copy_run):
    copy_run("full")
    set_limit(copy_run("limited", {"seed": 1}), "8 of 155 images")
    assert vrdzoo("report", "runs=out").count("limited to 8 of 155 images") == 1
    limits = {(row["run"], row["limit"]) for row in read_csv_rows()}
    assert limits == {("full", ""), ("limited", "8 of 155 images")}


def test_search_trials_are_ranked_by_validation_score_without_test_metrics(vrdzoo, copy_run):
    search_fields = {"search": ["model.lr"], "monitor": "predicate/recall@50/k=1"}
    for name, learning_rate, val_score, test_recall in (
        ("a", 0.1, 9, 97.53),
        ("b", 0.00123456789, 30, 86.42),
        ("c", 1e-5, None, 75.31),
    ):
        copy_run(
            name, {"model.lr": learning_rate}, {"recall": test_recall}, **search_fields, val_score=val_score
        )
    copy_run("diverged", **search_fields, finished=False)
    copy_run("not_a_trial")
    stdout = vrdzoo("report", "runs=out")
    assert [list(row.values()) for row in read_table("Trials")] == [
        ["1", "0.00123457", "30.00", "b"],
        ["2", "0.1", "9.00", "a"],
        ["3", "1e-05", "", "c"],
    ]
    page_text = ParsedPage("out/report.html").text
    for text in (stdout, page_text, Path("out/report.md").read_text(), Path("out/report.tex").read_text()):
        assert "0.00123457" in text
        assert not re.search(r"97\.53|86\.42|75\.31|Differences", text)
    assert "excluded: diverged" in page_text
    assert "against each setting: trials" in page_text
    assert page_text.count("By predicate") == 1  # only for the run that is not a trial


@pytest.mark.parametrize(
    ("values", "expected_scale", "expected_positions"),
    [
        ([1e-4, 1e-2], "log", [1e-4, 1e-2]),
        ([0, 1e-4, 1e-2], "symlog", [0, 1e-4, 1e-2]),
        ([0.001, 0.1, 0.3, 0.5], "linear", [0.001, 0.1, 0.3, 0.5]),
        (["sgd", "adamw", "sgd"], "linear", [1, 0, 1]),
    ],
)
def test_setting_axis_scale_depends_on_the_values(values, expected_scale, expected_positions):
    axes = create_figure(3, 3).subplots()
    assert plots._configure_setting_axis(axes, values) == pytest.approx(expected_positions)
    assert axes.get_xscale() == expected_scale


def test_report_accepts_several_directories_and_counts_each_run_once(vrdzoo, copy_run):
    for seed, name in enumerate(("a/run", "b/run", "c/run")):
        copy_run(name, {"seed": seed})
    report(["out/a", Path("out/b").absolute(), "out/b/run"])
    assert read_table("Results")[0].keys().isdisjoint({"Seeds"})
    assert "over 2 seeds" in Path("out/report.md").read_text()
    for runs in (["out/a", "out/typo"], []):
        with pytest.raises(InputError, match="contains no finished run"):
            report(runs)


def test_report_does_not_import_torch(tmp_path):
    runs = REPOSITORY / "tests/stored/format-1/lpga"
    launcher = [sys.executable, "-X", "importtime", "-m", "vrdzoo"]
    command = [*launcher, "report", f"runs={runs}", f"output={tmp_path}"]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "matplotlib" in import_log
    assert not re.search(r"\| +torch$", import_log, re.MULTILINE)


def test_metric_missing_from_one_seed_gives_an_empty_cell(vrdzoo, copy_run):
    copy_run("recent")  # replaces "old", which has the same settings and seed
    copy_run("complete", {"label": "complete"})
    for name, seed in (("old", 0), ("older", 1)):
        remove_metric(copy_run(name, {"seed": seed}), "mean_ap")
    vrdzoo("report", "runs=out")
    mixed_row, complete_row = read_table("Results")
    assert mixed_row["Seeds"] == "2"
    assert mixed_row["mean AP"] == ""
    assert complete_row["mean AP"]


@pytest.mark.parametrize(("seed_std", "image_std"), [(0.0, 3.0), (3.0, 0.0), (2.0, 2.0)])
def test_confidence_interval_has_95_percent_coverage(seed_std, image_std):
    """Simulate two variants of three seeds each, whose true difference is 1 point."""
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(400):
        first_values = 1 + rng.normal(0, image_std) + rng.normal(0, seed_std, 3)
        second_values = rng.normal(0, seed_std, 3)
        differences = first_values.mean() - second_values.mean() + rng.normal(0, image_std, 2000)
        lower, upper = compute_confidence_interval(differences, list(first_values), list(second_values))
        is_covered.append(lower <= 1 <= upper)
    assert 0.925 < np.mean(is_covered) < 0.99


def test_effect_interval_widens_with_variance_over_seeds(vrdzoo, copy_run):
    for name, width, recalls in (
        ("a", 4, (50, 50.1, 49.9)),
        ("b", 8, (50, 50.1, 49.9)),
        ("c", 16, (40, 50, 66)),
    ):
        for seed, recall in enumerate(recalls):
            copy_run(f"{name}{seed}", {"model.width": width, "seed": seed}, {"recall": recall})
    report("out")
    rows = read_table("Effects")
    effects = [(row["Change"], row["Gain"]) for row in rows]
    assert effects == [("width=8", "0.00"), ("width=16", "2.00")]
    # 2.776 and 4.303 are the 97.5% quantiles of Student's t with 4 and 2 degrees of freedom.
    expected_widths = [2 * 2.776 * 0.1 * (2 / 3) ** 0.5, 2 * 4.303 * 13.115 / 3**0.5]
    assert [np.ptp(parse_interval(row)) for row in rows] == pytest.approx(expected_widths, rel=0.15)


def test_reading_word_vectors_does_not_count_as_a_second_change(vrdzoo, copy_run):
    copy_run("with", {"model.width": 8}, uses_words=True)
    copy_run("without", {"model.width": 4}, uses_words=False)
    report("out")
    assert [row["Change"] for row in read_table("Effects")] == ["width=8"]
