"""Merging of the entries of an image that an annotation file lists more than once."""

from msgspec.structs import replace

from vrdzoo.structures.scene import Scene


def merge_scenes(first: Scene, second: Scene) -> Scene:
    """Return a copy of `first` extended with the objects and relations that only `second` has."""
    objects = list(first.objects)
    index_by_object = {(item.label, item.box): index for index, item in enumerate(objects)}
    merged_indices = []  # for each object of `second`, its index in `objects`
    for item in second.objects:
        merged_index = index_by_object.setdefault((item.label, item.box), len(objects))
        merged_indices.append(merged_index)
        if merged_index == len(objects):
            objects.append(item)

    relations = list(first.relations)
    existing_relations = {(relation.subject, relation.predicate, relation.object) for relation in relations}
    for relation in second.relations:
        subject_index = merged_indices[relation.subject]
        object_index = merged_indices[relation.object]
        if (subject_index, relation.predicate, object_index) not in existing_relations:
            relations.append(replace(relation, subject=subject_index, object=object_index))

    width = first.width or second.width
    height = first.height or second.height
    return replace(first, width=width, height=height, objects=objects, relations=relations)


def is_same_image(first: Scene, second: Scene) -> bool:
    """Return whether two entries with the same id refer to the same file and have no conflicting sizes."""
    sizes = {(scene.width, scene.height) for scene in (first, second) if scene.width and scene.height}
    return first.image == second.image and len(sizes) <= 1
