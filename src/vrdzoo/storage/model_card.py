"""The README.md of a saved model, with the metrics of the run that trained it."""

from textwrap import fill, indent
from typing import Any

from msgspec.structs import asdict
from tabulate import tabulate

from vrdzoo.errors import format_truncated_list
from vrdzoo.metrics.results import format_metric_name
from vrdzoo.storage.checkpoint import Checkpoint
from vrdzoo.storage.model_metrics import MetricRecord, get_public_name

TAGS = ["scene-graph-generation", "visual-relationship-detection"]
# Text from a user or a file goes into indented code blocks, where Markdown and HTML are not interpreted.
TEMPLATE = """---
{{ card_data }}
---

# A vrdzoo model for visual relationship detection

It {{ purpose }}.

{{ metadata }}

## Use

With this repository's name, or a directory that contains its files, as `NAME`:

```sh
vrdzoo predict checkpoint=NAME input=image.jpg
```

```python
import vrdzoo

scene = vrdzoo.load("NAME").predict("image.jpg")
```

## Metrics

{% if metrics -%}
In percent, from the run that trained it. They follow vrdzoo's protocols, which need not be the dataset's official metric.

{% if caveat %}{{ caveat }}

{% endif %}{{ metrics }}
{%- else -%}
None were recorded for these weights. `vrdzoo evaluate checkpoint=NAME data=...` measures them.
{%- endif %}
"""  # noqa: E501
PURPOSES = {
    "rank": "ranks the predicates for each pair of an image's objects",
    "judge": "classifies whether a predicate holds between two of an image's objects",
}


def build_card_fields(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the variables of `TEMPLATE`, except for `card_data`."""
    vocabulary = checkpoint.vocabulary
    metrics = checkpoint.metrics
    metadata = {
        "head": checkpoint.head,
        "pixels": str(checkpoint.pixels).lower(),
        "built on": ", ".join(map(get_public_name, checkpoint.revisions)),
        "trained on": metrics.dataset if metrics else None,
        "detector": metrics.detector if metrics else None,
        "predicates": format_truncated_list(vocabulary.predicates, 100),
        "labels": format_truncated_list(vocabulary.objects, 100),
    }
    metadata_lines = [f"{key + ':':<12}{value}" for key, value in metadata.items() if value]
    return {
        "purpose": PURPOSES[vocabulary.task],
        "metadata": _format_code_block("\n".join(metadata_lines)),
        "caveat": _format_code_block(fill(metrics.caveat, 100)) if metrics and metrics.caveat else None,
        "metrics": _format_metrics_table(metrics.results) if metrics and metrics.results else None,
    }


def _format_metrics_table(results: list[MetricRecord]) -> str:
    rows = []
    for result in results:
        split = f"{result.split} (limited to {result.limit})" if result.limit else result.split
        rows.append((split, format_metric_name(asdict(result)), result.value))
    return _format_code_block(tabulate(rows, ["split", "metric", "value"], floatfmt=".2f"))


def _format_code_block(text: str) -> str:
    return indent(text, "    ")
