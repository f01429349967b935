"""`recipe=tuned`: run the rows of the papers' tables with the heads' default settings."""

from typing import Any

from vrdzoo.report.paper_rows import ROW_NAMES, remove_vl_prefix


def apply_tuned_recipe(experiment: str, arguments: dict[str, Any]) -> str:
    """Set the default `label` in `arguments` to the experiment's row name, and return that name.

    Without `init=`, RVL-BERT starts from text-only BERT. `model.vl_knowledge` is then turned off and "+VL"
    is removed from the name, so the row "+VL" becomes "Basic".
    """
    row_name = ROW_NAMES.get(experiment, f"{experiment}, tuned")
    if arguments["model"].get("vl_knowledge") and not arguments["init"]:
        arguments["model"]["vl_knowledge"] = False
        row_name = remove_vl_prefix(row_name)
    arguments["label"] = arguments["label"] or row_name
    return row_name
