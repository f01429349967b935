"""`vrdzoo report`: find finished runs, compare them, and write the report files."""

import logging
import os
import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from tabulate import tabulate

from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.files import AnyPath, write_text
from vrdzoo.metrics.results import add_f1_records
from vrdzoo.models.registry import get_settings_class, list_head_names
from vrdzoo.report.csv_document import render_csv
from vrdzoo.report.grouping import group_runs
from vrdzoo.report.html_document import render_html
from vrdzoo.report.latex_document import render_latex
from vrdzoo.report.markdown_document import render_markdown
from vrdzoo.report.options import Names, ReportOptions, Rows
from vrdzoo.report.run_groups import Run
from vrdzoo.report.section import Section
from vrdzoo.report.tables import build_tables
from vrdzoo.storage.records import read_details, read_metrics, read_record, read_settings
from vrdzoo.storage.run_directory import select_essential_settings

log = logging.getLogger(__name__)

HTML_FILE = "report.html"
MARKDOWN_FILE = "report.md"
LATEX_FILE = "report.tex"
CSV_FILE = "results.csv"
REPORT_FILES = (HTML_FILE, MARKDOWN_FILE, LATEX_FILE, CSV_FILE)
SCORING_SUBCOMMANDS = ("train", "evaluate", "score")  # those that write metrics.json
PRINTED_TITLE_PREFIXES = ("Results", "Effects", "Schedules", "Trials", "Zero-shot")
NO_RUNS_MESSAGE = (
    "contains no finished run. Set runs= to the output directory of `train`, a sweep or a benchmark."
)


def report(
    runs: AnyPath | Sequence[AnyPath],
    output: AnyPath | None = None,
    *,
    metric: Names = None,
    columns: Names = None,
    compare: Rows = None,
) -> Path:
    """Compare finished runs, and write report.html, report.md, report.tex and results.csv.

    Args:
        runs: One or more directories, which are searched recursively for runs.
        output: The directory to write to. The default is `runs`, or the common parent of several.
        metric: The metric whose differences are tested, such as "mean_ap" or "predcls/mean_recall@100", or a
            list of them. The default is the runs' `monitor`.
        columns: The main table's metrics and costs: "parameters", "trainable_parameters", "train_seconds" and
            "latency_ms".
        compare: The two rows whose differences are plotted by predicate, as names or as numbers from 1. The
            default is the two best.

    Returns:
        The path of report.html.

    Example:
        >>> report(["runs/lpga", "runs/onepass"], output="comparison", metric="mean_ap")
    """
    options = ReportOptions(metric, columns, compare)
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    roots = [Path(path).expanduser() for path in paths]
    is_finished_by_directory: dict[Path, bool] = {}
    for root in roots:
        is_finished_by_directory |= _find_scoring_runs(root)

    finished_directories = [path for path, is_finished in is_finished_by_directory.items() if is_finished]
    unfinished_names = [
        path.name for path, is_finished in is_finished_by_directory.items() if not is_finished
    ]
    if not finished_directories:
        root_names = format_truncated_list([str(root) for root in roots]) or "runs=[]"
        raise InputError(f"{root_names} {NO_RUNS_MESSAGE}")
    if unfinished_names:
        log.warning("Unfinished runs, excluded: %s", format_truncated_list(unfinished_names))

    default_output = roots[0] if len(roots) == 1 else os.path.commonpath([root.resolve() for root in roots])
    output_directory = Path(output or default_output).expanduser()
    return write_report(finished_directories, output_directory, unfinished_names, options)


def _find_scoring_runs(root: Path) -> dict[Path, bool]:
    """Map the resolved directory of each scoring run under `root` to whether the run has finished."""
    is_finished_by_directory = {}
    for record_path in sorted(root.rglob("run.json")):
        record = read_record(record_path.parent)
        if record["verb"] in SCORING_SUBCOMMANDS:
            is_finished_by_directory[record_path.parent.resolve()] = record["finished"]
    if not is_finished_by_directory:
        raise InputError(f"{root} {NO_RUNS_MESSAGE}")
    return is_finished_by_directory


def validate_report_directory(output: Path) -> None:
    """Raise InputError if writing a report to `output` would overwrite files that vrdzoo did not write.

    An earlier vrdzoo report may be overwritten, so that it can be updated when its runs change.
    """
    html_path = output / HTML_FILE
    if html_path.is_file() and b"<title>vrdzoo report</title>" in html_path.read_bytes()[:500]:
        return
    existing_files = [name for name in REPORT_FILES if (output / name).exists()]
    if existing_files:
        raise InputError(
            f"{output} already contains {format_truncated_list(existing_files)}, which vrdzoo did not write. "
            "Set output= to another directory."
        )


def write_report(
    run_directories: Sequence[Path], output: Path, failed: Sequence[str], options: ReportOptions
) -> Path:
    """Write the report files to `output`, print the main tables, and return the path of report.html.

    `failed` holds the names of failed or unfinished runs, which the report lists as excluded.
    """
    validate_report_directory(output)
    groups = group_runs(map(_read_run, run_directories))
    options.validate_groups(groups)
    sections = [Section(group, list(build_tables(group, options)), options) for group in groups]
    documents = {
        HTML_FILE: render_html(sections, failed),
        MARKDOWN_FILE: render_markdown(sections, failed),
        LATEX_FILE: render_latex(sections),
        CSV_FILE: render_csv(sections),
    }
    for file_name, text in documents.items():
        write_text(output / file_name, text)
    for section in sections:
        _print_section(section)
    print(f"\nWrote the report to {output / HTML_FILE}")
    return output / HTML_FILE


def _print_section(section: Section) -> None:
    print(f"\n{section.group.title}\n{section.caveat}".rstrip())
    for table in section.tables:
        if table.title.startswith(PRINTED_TITLE_PREFIXES):
            # Wrap the headings, so that the table fits a terminal.
            header = [
                re.sub(r", | (?=\(|params|time)", "\n", f"{protocol}\n{heading}".lstrip())
                for protocol, heading in zip_longest(table.column_groups, table.header, fillvalue="")
            ]
            print(table.title)
            print(tabulate(table.rows, header, disable_numparse=True))


def _read_run(directory: Path) -> Run:
    record = read_record(directory)
    config = read_settings(directory, record)
    if data_root := config.get("data", {}).get("root"):  # release 0.2.0 did not record its name
        record.setdefault("dataset_directory", Path(data_root).name)
    settings = _select_comparable_settings(config, record)
    metrics = read_metrics(directory)
    metrics["results"] = add_f1_records(metrics["results"])
    inactive_settings = _list_inactive_settings(record)
    return Run(directory, settings, record, metrics, read_details(directory), inactive_settings)


def _select_comparable_settings(config: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """Return everything that can change a run's metrics, apart from the dataset, under dotted keys."""
    settings = select_essential_settings(config)
    # The inputs that the run read, such as images and word vectors, count as settings.
    for input_name, fingerprint in record["inputs"].items():
        if fingerprint and input_name != "data":
            settings[input_name] = _abbreviate_fingerprint(fingerprint)
    # Use the recorded values, not the requested ones: a baseline ignores `pixels` and `words`.
    schedule = record.get("schedule") or {}
    settings["pixels"] = record.get("pixels")
    settings["batch size"] = schedule.get("batch_size")
    settings["precision"] = record.get("precision")
    settings["continued"] = record.get("continued") or None
    if not record.get("uses_words"):
        settings = {key: value for key, value in settings.items() if not key.startswith("word")}
    return settings


def _abbreviate_fingerprint(fingerprint: str) -> str:
    """Shorten a hash to 8 digits. A name that contains "/" is returned unchanged."""
    return fingerprint if "/" in fingerprint else fingerprint[-16:][:8]


def _list_inactive_settings(record: dict[str, Any]) -> frozenset[str]:
    """Return the keys of the head's visual settings if the run had pixels=false, so they had no effect."""
    if record.get("pixels") is not False or record["model"] not in list_head_names():
        return frozenset()
    visual_settings = get_settings_class(record["model"]).visual_settings
    return frozenset(f"model.{name}" for name in visual_settings)
