"""python tools/smoke_test.py: run the README's first command from an installed wheel, in fp32 and in bf16.

It uses the real ready model and detector, and is skipped if their weights cannot be downloaded.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.cbook
from huggingface_hub import hf_hub_download

from vrdzoo.inference.detectors.hub_detector import DETR
from vrdzoo.training.settings import SIGLIP

REPOSITORY = Path(__file__).parent.parent
SAMPLE_IMAGE = "grace_hopper.jpg"  # a public-domain portrait among Matplotlib's sample data
MAX_SCORE_DIFFERENCE = 0.05  # of the top triplet, between the precisions


def install_wheel(work_directory: Path) -> Path:
    """Build the wheel from a copy of the sources, install it, and return its site directory."""
    source_directory, site_directory = work_directory / "source", work_directory / "site"
    for name in ("src", "conf"):
        shutil.copytree(REPOSITORY / name, source_directory / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source_directory)
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", site_directory]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source_directory], check=True)
    return site_directory


def run_first_command(work_directory: Path, site_directory: Path, precision: str) -> tuple[tuple, float]:
    """Return the top triplet and its score."""
    line = re.findall(r"^vrdzoo .*", (REPOSITORY / "README.md").read_text(), re.MULTILINE)[0]
    program, *arguments = shlex.split(line, comments=True)
    subprocess.run(
        [site_directory / "bin" / program, *arguments, f"precision={precision}", f"output={precision}"],
        cwd=work_directory,
        env=os.environ | {"PYTHONPATH": str(site_directory), "VRDZOO_CACHE": str(work_directory / "cache")},
        check=True,
    )
    for kind in ("scene", "graph"):
        if not (work_directory / precision / f"pictures/photo.jpg.{kind}.png").is_file():
            sys.exit(f"precision={precision} drew no {kind} picture.")
    scene = json.loads((work_directory / precision / "predictions.jsonl").read_text())
    best, labels = scene["relations"][0], [item["label"] for item in scene["objects"]]
    return (labels[best["subject"]], best["predicate"], labels[best["object"]]), best["score"]


def main() -> None:
    for model_name in (SIGLIP, DETR):
        try:
            hf_hub_download(model_name, "model.safetensors")
        except Exception as error:  # the client's errors share no base class
            print(f"SKIPPED the smoke test: {model_name} cannot be downloaded ({type(error).__name__}).")
            return
    with TemporaryDirectory() as name:
        work_directory = Path(name)
        site_directory = install_wheel(work_directory)
        shutil.copy(
            matplotlib.cbook.get_sample_data(SAMPLE_IMAGE, asfileobj=False), work_directory / "photo.jpg"
        )
        fp32_triplet, fp32_score = run_first_command(work_directory, site_directory, "32")
        bf16_triplet, bf16_score = run_first_command(work_directory, site_directory, "bf16")
    print(f"Top triplet: {fp32_triplet} {fp32_score:.3f} in fp32, {bf16_triplet} {bf16_score:.3f} in bf16")
    if fp32_triplet != bf16_triplet or abs(fp32_score - bf16_score) > MAX_SCORE_DIFFERENCE:
        sys.exit("The two precisions disagree.")


if __name__ == "__main__":
    main()
