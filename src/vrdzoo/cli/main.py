"""The entry point of `vrdzoo SUBCOMMAND key=value ...`."""

import io
import sys

from vrdzoo.errors import InputError, report_errors

SUBCOMMANDS = {
    "train": "Train a head, and evaluate its best checkpoint",
    "evaluate": "Evaluate a checkpoint on a dataset",
    "benchmark": "Train several heads or experiments, and compare them",
    "score": "Compute the metrics of a predictions file",
    "predict": "Predict relations for a scene file or for images",
    "inspect": "Validate a dataset, and write its statistics and sample images",
    "convert": "Write any dataset as scene files",
    "report": "Compare finished runs",
    "import": "Convert VL-BERT's or RVL-BERT's released weights",
    "export": "Write a checkpoint as one ONNX file",
    "pretrain": "Pretrain RVL-BERT on captions or relation phrases",
    "prepare": "Download a command's weights and fill the feature cache, for offline nodes",
    "cache": "List or clear the feature cache",
}
USAGE = "\n".join(
    [
        "usage: vrdzoo SUBCOMMAND key=value ...\n",
        *(f"  {subcommand:<10} {description}" for subcommand, description in SUBCOMMANDS.items()),
        "\nexample: vrdzoo train model=lpga data=vrd data.root=DIR output=OUT",
        "`vrdzoo SUBCOMMAND --help` lists its settings. -m runs a sweep: vrdzoo train -m seed=0,1,2",
        "`prepare` goes before another subcommand: vrdzoo prepare benchmark data=vrd data.root=DIR",
    ]
)


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. `arguments` defaults to `sys.argv[1:]`."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if len(arguments) > 1 and arguments[0] in ("-m", "--multirun"):
        arguments.insert(1, arguments.pop(0))  # move the flag after the subcommand
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The encoding of stdout may not cover a label's characters, as on Windows.
        sys.stdout.reconfigure(errors="backslashreplace")
    with report_errors():
        if not arguments or arguments[0] in ("-h", "--help", "help") or arguments == ["prepare", "--help"]:
            print(USAGE)
        elif arguments[0] == "--version":
            from importlib.metadata import version

            print(version("vrdzoo"))
        elif arguments[0] not in SUBCOMMANDS:
            raise InputError(f"There is no subcommand {arguments[0]!r}.\n\n{USAGE}")
        else:
            from vrdzoo.cli.dispatch import dispatch_subcommand

            dispatch_subcommand(arguments[0], arguments[1:])
