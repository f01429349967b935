"""Choosing the task from a dataset's vocabulary and a head's settings."""

from collections.abc import Mapping
from typing import Any

from vrdzoo.errors import InputError
from vrdzoo.structures.scene import Vocabulary
from vrdzoo.tasks.base import Task
from vrdzoo.tasks.binary_classification import BinaryClassification
from vrdzoo.tasks.ranking import SigmoidRanking, SoftmaxRanking

TASK_SETTINGS = ("predicate_loss", "negatives", "max_positives", "max_pairs")  # those that `build_task` reads
TASK_DESCRIPTIONS = {"rank": "predicate ranking", "judge": "binary classification"}


def build_task(vocabulary: Vocabulary, settings: Mapping[str, Any]) -> Task:
    if vocabulary.task == "judge":
        return BinaryClassification(vocabulary.predicates)
    task_class = SigmoidRanking if settings["predicate_loss"] == "sigmoid" else SoftmaxRanking
    return task_class(
        vocabulary.predicates, settings["negatives"], settings["max_positives"], settings["max_pairs"]
    )


def validate_task(model_vocabulary: Vocabulary, data_vocabulary: Vocabulary) -> None:
    model_task, data_task = model_vocabulary.task, data_vocabulary.task
    if data_task != model_task:
        raise InputError(
            f"Task mismatch: the model has task={model_task!r} ({TASK_DESCRIPTIONS[model_task]}), but the "
            f"dataset has task={data_task!r} ({TASK_DESCRIPTIONS[data_task]}). Use data of the same kind "
            '(true/false data has "holds").'
        )
