"""The rows of the papers' tables."""

# The name that each experiment's row has in its paper, in the papers' order.
ROW_NAMES = {
    "rvl_bert_basic": "Basic",
    "rvl_bert_vl": "+VL",
    "rvl_bert_vl_s": "+VL+S",
    "rvl_bert_bce": "+VL+S+M, BCE",
    "rvl_bert_paper": "+VL+S+M",
    "rvl_bert_add3": "+VL+S+M, add 0.3",
    "rvl_bert_add5": "+VL+S+M, add 0.5",
    "rvl_bert_add7": "+VL+S+M, add 0.7",
    "rvl_bert_vrd": "+VL+S+M on vrd",
    "rvl_bert_spatialsense": "+VL+S+M on spatialsense",
    "rvl_bert_vg150": "+VL+S+M on vg150",
    "lpga_baseline": "Baseline",
    "lpga_spatial": "Spatial attention",
    "lpga_channel": "Channel attention",
    "lpga_lr": "LR",
    "lpga_pr": "PR",
    "lpga_paper": "Final",
}


def remove_vl_prefix(row_name: str) -> str:
    """Return the name of a row of RVL-BERT's that starts from text-only BERT."""
    return row_name.removeprefix("+VL") or "Basic"


def get_row_index(label: str) -> int:
    """Return the position of an experiment or a row name in the papers. Any other label comes last."""
    for index, (experiment, row_name) in enumerate(ROW_NAMES.items()):
        if label in (experiment, row_name, remove_vl_prefix(row_name)):
            return index
    return len(ROW_NAMES)
