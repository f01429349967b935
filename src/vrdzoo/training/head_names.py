"""The name under which a head class is registered and stored."""

from vrdzoo.plugins import HEAD_GROUP, get_entry_points


def get_head_name(head_class: type) -> str:
    """Return its own name or its entry point's. A parent's would load its checkpoints as the parent."""
    if "name" in vars(head_class):
        return vars(head_class)["name"]
    candidates = (entry for entry in get_entry_points(HEAD_GROUP) if entry.attr == head_class.__qualname__)
    return next((entry.name for entry in candidates if entry.load() is head_class), head_class.__qualname__)
