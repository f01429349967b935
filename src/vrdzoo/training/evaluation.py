"""The callback that computes validation and test metrics."""

from collections.abc import Sequence

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.utilities.types import STEP_OUTPUT

from vrdzoo.data.collation import Collator, ScoringBatch, Stage
from vrdzoo.data.module import SceneDataModule
from vrdzoo.errors import InputError
from vrdzoo.inference.api import PredictMixin
from vrdzoo.inference.detectors.base import DetectionSource
from vrdzoo.inference.evaluator import EvaluationConfig, Evaluator
from vrdzoo.metrics.protocols import ProtocolLike
from vrdzoo.metrics.results import EvaluationResults, format_metric_name
from vrdzoo.structures.precision import AUTOCAST_DTYPES


class Evaluation(Callback):
    """Scores a head in validation and testing. A head adds a default one unless the Trainer has one.

    Validation logs `val/loss`, and the monitored metric as `val/score`. Testing logs every metric.

    Args:
        protocols: Names or `Protocol` objects; by default, the dataset's.
        top: The values of K in Recall@K.
        k: The numbers of predicates that a pair may contribute.
        monitor: The metric that becomes `val/score`, such as "mean_recall@100".
        split: The prefix of the test metrics' names.
        predicates: For the ready model, the predicates to score.
        detector: The source of objects for protocols such as sgdet, as `train` and `evaluate` build it.
        keep_predictions: Whether the evaluator keeps the first protocol's predicted scenes.

    Example:
        >>> trainer = Trainer(callbacks=[Evaluation(protocols=["predcls"], top=[20, 50], k=[1])])
        >>> trainer.test(head, data)
    """

    evaluator: Evaluator  # of the current or the last validation or test epoch

    def __init__(
        self,
        protocols: Sequence[ProtocolLike] | None = None,
        top: Sequence[int] | None = None,
        k: Sequence[int] | None = None,
        *,
        monitor: str | None = None,
        split: str = "test",
        predicates: Sequence[str] | None = None,
        detector: DetectionSource | None = None,
        keep_predictions: bool = False,
    ) -> None:
        self.config = EvaluationConfig(protocols, top, k, split, keep_predictions, monitor)
        self.predicates = predicates
        self.detector = detector
        self.results = EvaluationResults()
        self.val_score: float | None = None  # None until the current training epoch is validated

    def build_evaluator(
        self, head: PredictMixin, data: SceneDataModule | None, is_validation: bool
    ) -> Evaluator:
        predictor = head.build_predictor(self.predicates, self.detector)
        return Evaluator(predictor, data, self.config, is_validation)

    def build_collator(self, trainer: Trainer, stage: Stage) -> Collator:
        evaluator = self._build_trainer_evaluator(trainer, is_validation=stage == "val")
        return evaluator.build_collator(AUTOCAST_DTYPES.get(trainer.precision))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.val_score = None

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.evaluator = self._build_trainer_evaluator(trainer, is_validation=True)

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.evaluator = self._build_trainer_evaluator(trainer, is_validation=False)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if isinstance(outputs, ScoringBatch):
            with trainer.precision_plugin.forward_context():
                self.evaluator.add_batch(outputs)

    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_results(pl_module, trainer.sanity_checking or _is_limited(trainer.limit_val_batches))
        # Both values are already equal on every rank.
        if (loss := self.evaluator.compute_loss()) is not None:
            pl_module.log("val/loss", loss)
        self.val_score = self.evaluator.get_monitored_value(self.results)
        if self.val_score is not None:
            pl_module.log("val/score", self.val_score)
            trainer.progress_bar_metrics["val/score"] = self.val_score

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_results(pl_module, _is_limited(trainer.limit_test_batches))

    def _log_results(self, pl_module: LightningModule, is_limited: bool) -> None:
        self.results = self.evaluator.compute_results(is_limited)
        records = self.results.results
        pl_module.log_dict({f"{x['split']}/{format_metric_name(x)}": x["value"] for x in records})

    def _build_trainer_evaluator(self, trainer: Trainer, is_validation: bool) -> Evaluator:
        module = trainer.lightning_module
        head = module.head if isinstance(module, EvaluationModule) else module
        assert isinstance(head, PredictMixin)
        return self.build_evaluator(head, getattr(trainer, "datamodule", None), is_validation)


class EvaluationModule(LightningModule):
    """Lets a Trainer run the test loop for a head that is not a LightningModule, such as an ONNX file."""

    def __init__(self, head: PredictMixin) -> None:
        super().__init__()
        self.head = head

    def build_collator(self, stage: Stage) -> Collator:
        return get_evaluation(self.trainer).build_collator(self.trainer, stage)

    def on_test_start(self) -> None:
        self.head.build_predictor().backend.to(self.device)

    def test_step(self, batch: ScoringBatch, batch_index: int) -> ScoringBatch:  # type: ignore[override]
        return batch


def list_callbacks[Kind: Callback](trainer: Trainer, kind: type[Kind]) -> list[Kind]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def get_evaluation(trainer: Trainer) -> Evaluation:
    evaluations = list_callbacks(trainer, Evaluation)
    if len(evaluations) != 1:
        raise InputError(
            f"The Trainer needs one Evaluation callback, but has {len(evaluations)}. `train` and `evaluate` "
            "add their own. An override of `configure_callbacks` must include the parent's callbacks."
        )
    return evaluations[0]


def _is_limited(batch_limit: float) -> bool:
    """An integer limit is a number of batches, and a float a fraction of them."""
    return isinstance(batch_limit, int) or batch_limit < 1
