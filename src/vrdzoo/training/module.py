"""The LightningModule that every head extends."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import msgspec
import torch
from huggingface_hub import ModelCard, ModelHubMixin
from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.utilities import move_data_to_device
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor

from vrdzoo.backbones.cache import DEFAULT_CACHE_GB, FeatureCache
from vrdzoo.backbones.preprocessing import Preprocessing
from vrdzoo.backbones.vision import VisionBackbone
from vrdzoo.backbones.word_settings import KeyedVectors, Words, parse_word_settings
from vrdzoo.backbones.words import LabelVectors, WordTable, convert_keyed_vectors
from vrdzoo.data.collation import BatchBuilder, Collator, ScoringBatch, Stage, TrainingCollator
from vrdzoo.data.flips import map_flipped_predicates
from vrdzoo.data.module import SceneDataModule
from vrdzoo.errors import InputError, validate_settings
from vrdzoo.files import AnyPath
from vrdzoo.inference.api import PredictMixin
from vrdzoo.inference.backend import ObjectScorer
from vrdzoo.inference.selection import TripletSelection
from vrdzoo.nn.compilation import compile_method
from vrdzoo.nn.features import ImageMapExtractor
from vrdzoo.nn.object_classifier import ObjectClassifier
from vrdzoo.nn.visual_gate import VisualGate
from vrdzoo.settings_docs import document_settings
from vrdzoo.storage.checkpoint import Checkpoint, read_checkpoint
from vrdzoo.storage.hub import Hub
from vrdzoo.storage.locations import resolve_checkpoint_path
from vrdzoo.storage.migrations import CHECKPOINT_FORMAT_VERSION, PREPROCESSING_VERSION
from vrdzoo.storage.model_metrics import ModelMetrics
from vrdzoo.structures.batch import Batch
from vrdzoo.structures.example import Example
from vrdzoo.structures.precision import AUTOCAST_DTYPES, get_autocast_dtype, parse_precision
from vrdzoo.structures.scene import Scene, TrainingRecord, Vocabulary
from vrdzoo.tasks.base import Task
from vrdzoo.tasks.factory import build_task, validate_task
from vrdzoo.tasks.object_classification import ObjectClassification
from vrdzoo.training import hub, weights
from vrdzoo.training.evaluation import Evaluation, get_evaluation, list_callbacks
from vrdzoo.training.feature_memory import FeatureMemory
from vrdzoo.training.head_names import get_head_name
from vrdzoo.training.loss_check import LossCheck
from vrdzoo.training.optimization import ParameterGroup, build_optimizer
from vrdzoo.training.settings import SIGLIP, HeadSettings, RunProperties

OBJECT_CLASSIFIER_IMAGE_SIZE = 448  # the long side for `naming_backbone`, unless it has a fixed size
OBJECT_CLASSIFIER_WEIGHT_DECAY = 0.02  # calibrates its probabilities, which rank the triplets
IMAGE_DROPOUT = 0.3
PUBLIC_ARGUMENTS = ("vocabulary", "pixels", "words", "cache", "cache_gb")
ARGUMENTS_DOCSTRING = """

Args:
    vocabulary: The dataset's labels and predicates, as in `data.vocabulary`.
    pixels: Whether the head reads images. With False, it uses labels and boxes alone.
    words: The source of word vectors, as in {{"name": "word2vec", "path": FILE}}; or gensim KeyedVectors.
    cache: The directory of the feature cache.
    cache_gb: The maximum size of the feature cache; 0 disables it.

Example:
    >>> head = {name}(data.vocabulary, lr=0.001)
    >>> Trainer(max_epochs=10).fit(head, data)
    >>> scene = head.predict("image.jpg", boxes, labels)
"""


class AttentionMap(NamedTuple):
    title: str
    mask: Tensor  # [rows, columns]
    box: list[float]  # the region that the mask covers, in pixels


class RelationModule(LightningModule, PredictMixin, ModelHubMixin):
    """The base of every head. A subclass builds its layers in `__init__`, and defines `pair_logits`.

    Its task samples the pairs and computes the loss. The `Evaluation` callback computes the metrics.

    Example:
        >>> class BoxHead(RelationModule):
        ...     sees_pixels = False
        ...     def __init__(self, vocabulary, **options):
        ...         super().__init__(vocabulary, **options)
        ...         self.classifier = nn.Linear(8, self.classes)
        ...     def pair_logits(self, batch, encoded):
        ...         return self.classifier(batch.unit_boxes[batch.pairs].flatten(1))  # [P, classes]
    """

    name: str = ""  # in the entry-point group
    Settings: ClassVar[type[HeadSettings]] = HeadSettings
    sees_pixels: ClassVar[bool] = True  # False for a head that never reads images
    requires_trained_pixels: ClassVar[bool] = True  # False if a checkpoint with pixels also runs without
    is_open_vocabulary: ClassVar[bool] = False  # it can score predicates that it was not trained on
    has_relation_model: ClassVar[bool] = False  # a `RelationModel` compiles it and classifies its objects
    learns_from_steps: ClassVar[bool] = True  # False if `on_fit_start` does all its fitting
    chunk: ClassVar[int] = 4096  # the maximum number of pairs in one call of `pair_logits`
    gpu_chunks: ClassVar[int] = 1  # its multiplier on a GPU
    has_attention_maps = False
    predicate_counts: Tensor  # [predicates] in the training split

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("vrdzoo.models."):
            cls.__doc__ = (cls.__doc__ or "") + ARGUMENTS_DOCSTRING.format(name=cls.__name__)
            parameters = inspect.signature(RelationModule.__init__).parameters
            document_settings(cls, [parameters[name] for name in PUBLIC_ARGUMENTS], cls.Settings)

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        pixels: bool = True,
        words: Words = None,
        cache: AnyPath | None = None,
        cache_gb: float = DEFAULT_CACHE_GB,
        # A checkpoint supplies these four.
        revisions: dict[str, str] | None = None,
        preprocessing_version: int = PREPROCESSING_VERSION,
        word_vectors: Tensor | None = None,
        prompt_vectors: Tensor | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if "precision" not in self.Settings.__struct_fields__:  # a plugin may have a setting of that name
            self.precision = parse_precision(settings.pop("precision", "auto"))
        self.name = get_head_name(type(self))
        self.vocabulary = vocabulary
        self.settings: Any = validate_settings(settings, self.Settings, f"model={self.name}")
        self.pixels = validate_settings(pixels, bool, "pixels") and self.sees_pixels
        self.words = parse_word_settings(words)
        self.cache = FeatureCache(cache, cache_gb)
        self.hub = Hub(revisions, cache, preprocessing_version)
        self.task = build_task(vocabulary, msgspec.structs.asdict(self.settings))
        self.background = self.task.has_background
        self.classes = self.task.class_count
        self.object_task = ObjectClassification(vocabulary.objects)
        self.training_record: TrainingRecord | None = None
        self.word_table: WordTable | None = None
        self.prompt_vectors = prompt_vectors
        self._word_vectors = (
            convert_keyed_vectors(words, vocabulary.objects)
            if isinstance(words, KeyedVectors)
            else word_vectors
        )
        self._card_metrics: ModelMetrics | None = None  # while the weights are those that were scored
        self.register_buffer("predicate_counts", torch.zeros(len(vocabulary.predicates), dtype=torch.long))
        if self.settings.name_objects and not self.pixels:
            raise InputError(
                f"model={self.name} has no pixels here, so it cannot classify objects. Use a head that reads "
                "images; or for protocol sgcls, give the labels as detector=FILE."
            )
        if self.settings.name_objects and not self.has_relation_model:
            self.object_classifier = self.build_standalone_object_classifier()
        self.save_hyperparameters(
            {"model": self.name, "pixels": self.pixels} | msgspec.to_builtins(self.settings)
        )

    # What a head defines

    def encode(self, batch: Batch) -> Any:
        """Compute what all pairs of the batch share. `pair_logits` receives it for each chunk of pairs."""
        return None

    def pair_logits(self, batch: Batch, encoded: Any) -> Tensor:
        """Return [P, classes]. With `self.background`, column 0 is the class "no relationship".

        A pair's logits must not depend on which other pairs are scored, or on the other images.
        """
        raise NotImplementedError

    def loss(self, batch: Batch, targets: Tensor) -> Tensor:
        return self.task.compute_loss(self(batch), batch.queries, targets)

    def object_logits(self, batch: Batch) -> Tensor:
        """Return [N, labels] from pixels and boxes. It must not read `batch.labels`, the targets."""
        return self.object_classifier(batch)

    def compute_object_loss(self, batch: Batch) -> Tensor:
        return self.object_task.compute_loss(self.object_logits(batch), batch.visible_labels)

    def build_parameter_groups(self) -> list[ParameterGroup]:
        return [{"params": [parameter for parameter in self.parameters() if parameter.requires_grad]}]

    def list_departures(self, run: RunProperties) -> list[str]:
        """Describe each way in which the settings or the `run` differ from the head's paper."""
        return []

    def compute_attention_maps(self, batch: Batch, predicate_ids: list[int]) -> list[AttentionMap]:
        """With `has_attention_maps`: return the maps of a batch's only pair, for its best predicates."""
        raise NotImplementedError

    # Building blocks for `__init__`

    def get_word_table(self) -> WordTable:
        """Return the word vectors that `words` selects. Checkpoints then store those of the vocabulary."""
        if self.word_table is None:
            self.word_table = WordTable(
                self.vocabulary.objects, self.words, self.hub, self.cache, self._word_vectors
            )
        return self.word_table

    def label_vectors(self) -> LabelVectors:
        """Return a module from N labels to their word vectors [N, size], on the head's device."""
        return LabelVectors(self.get_word_table())

    def build_standalone_object_classifier(self) -> ObjectClassifier:
        backbone = VisionBackbone(self.settings.naming_backbone or SIGLIP, self.hub, finetune=False)
        extractor = ImageMapExtractor(
            backbone, self.cache, backbone.get_preprocessing(OBJECT_CLASSIFIER_IMAGE_SIZE)
        )
        return ObjectClassifier(backbone, len(self.vocabulary.objects), extractor, owns_backbone=True)

    # The `Backend` of a `Predictor`

    def forward(self, batch: Batch) -> Tensor:
        """Return logits [P, classes] in fp32."""
        return torch.cat([logits for _, logits in self.iterate_logits(batch)])

    def iterate_logits(self, batch: Batch) -> Iterator[tuple[Batch, Tensor]]:
        encoded = self.encode(batch)
        should_compile = self.settings.compile and self.training and not self.has_relation_model
        pair_logits = compile_method(self.pair_logits) if should_compile else self.pair_logits
        for chunk in self.split_pairs(batch):
            yield chunk, pair_logits(chunk, encoded).float()

    def split_pairs(self, batch: Batch) -> Iterable[Batch]:
        if batch.pair_inputs is not None or len(batch.pairs) <= self.pair_chunk_size:
            return [batch]
        return self.build_batch_builder(get_autocast_dtype(self.device)).split_pairs(
            batch, self.pair_chunk_size
        )

    @property
    def pair_chunk_size(self) -> int:
        return self.chunk * (self.gpu_chunks if self.device.type == "cuda" else 1)

    @property
    def benefits_from_cpu_bf16(self) -> bool:
        """Without a pretrained encoder, the casts cost more than they save."""
        return bool(weights.find_encoders(self))

    def build_batch_builder(self, autocast: torch.dtype | None, task: Task | None = None) -> BatchBuilder:
        return BatchBuilder()

    def list_preprocessings(self) -> list[Preprocessing]:
        classifier = self._find_object_classifier() if self.settings.name_objects else None
        return [classifier.extractor.preprocessing] if classifier and classifier.extractor else []

    def select_predicates(self, names: list[str]) -> Task:
        return self.task.select_predicates(names)

    def compute_balance_penalty(self, task: Task) -> Tensor:
        log_counts = self.predicate_counts.add(1).float().log()
        return log_counts - log_counts.mean()

    def get_object_scorer(self) -> ObjectScorer | None:
        return self.object_logits if self.settings.name_objects else None

    # Lightning's loops

    @property
    def flips_images(self) -> bool:
        """Flipping doubles the backbone's work, so it is the default only without pixels."""
        is_requested = not self.pixels if self.settings.flip is None else self.settings.flip
        return is_requested and self.vocabulary.flip_safe

    @property
    def image_dropout(self) -> float:
        """Behind a `VisualGate`, this fraction of the training scenes gives only its labels and boxes."""
        return IMAGE_DROPOUT if any(isinstance(module, VisualGate) for module in self.modules()) else 0

    def configure_callbacks(self) -> list[Callback]:
        kinds = [LossCheck, Evaluation, *[FeatureMemory] * self.settings.is_lightweight()]
        return [kind() for kind in kinds if not list_callbacks(self.trainer, kind)]

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        groups = self.build_parameter_groups()
        if classifier := self._find_object_classifier():  # it gets the last group
            classifier_parameters = [classifier.weight, classifier.bias]
            for group in groups:
                group["params"] = [x for x in group["params"] if x not in set(classifier_parameters)]
            options = {"lr": self.settings.naming_lr, "weight_decay": OBJECT_CLASSIFIER_WEIGHT_DECAY}
            groups.append({"params": classifier_parameters} | options)
        return build_optimizer(self.settings, groups, self.trainer)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.settings.clip:
            # The object classifier's gradient must not scale down that of the network.
            groups = optimizer.param_groups[:-1] if self.settings.name_objects else optimizer.param_groups
            parameters = [parameter for group in groups for parameter in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, self.settings.clip)

    def build_collator(self, stage: Stage) -> Collator:
        """Return the function from examples to a step's input, which runs in the DataLoader's workers."""
        autocast = AUTOCAST_DTYPES.get(self.trainer.precision)
        if (data := self._get_data()) and self.word_table and self.word_table.is_open_vocabulary:
            self.word_table(data.reader.vocabulary.objects)  # so that no worker has to load the text encoder
        if stage == "train":
            can_flip = self.vocabulary.flip_safe and self.settings.flip is not False
            flipped_predicates = map_flipped_predicates(self.vocabulary.predicates) if can_flip else None
            builder = self.build_batch_builder(autocast)
            return TrainingCollator(
                self.task, builder, flipped_predicates, self.flips_images, self.image_dropout
            )
        if stage == "predict":
            return self.build_predictor().build_collator(autocast)
        return get_evaluation(self.trainer).build_collator(self.trainer, stage)

    def get_training_scenes(self) -> Iterable[Scene]:
        """Return the full training split, on every rank."""
        self.trainer.fit_loop.setup_data()
        loader: Any = self.trainer.train_dataloader
        return loader.dataset.examples.scenes

    def on_fit_start(self) -> None:
        self.validate_initial_weights()
        self.train()
        if data := self._get_data():
            counts = data.reader.splits["train"].statistics.predicates
            if self.vocabulary.predicates:  # pretraining has none
                self.task.validate_training_predicates(counts)
                validate_task(self.vocabulary, data.reader.vocabulary)
            self.predicate_counts.copy_(torch.tensor([counts[name] for name in self.vocabulary.predicates]))
            self.training_record = (
                self.training_record or TrainingRecord()
            ) | data.reader.build_training_record()

    def on_train_start(self) -> None:
        self._card_metrics = None

    def training_step(self, loaded: Any, batch_index: int) -> Tensor:
        batch, targets = self._collate(loaded, "train")
        if batch is None:  # every rank must still run a backward pass over every parameter
            return 0 * torch.stack([x.sum() for x in self.parameters() if x.requires_grad]).sum()
        loss = self.loss(batch, targets)
        self.log("train/loss", loss, batch_size=len(batch.photos))
        if self.settings.name_objects:
            object_loss = self.compute_object_loss(batch)
            self.log("train/naming_loss", object_loss, batch_size=len(batch.photos))
            loss = loss + object_loss
        return loss

    def validation_step(self, loaded: Any, batch_index: int) -> ScoringBatch:  # type: ignore[override]
        """The `Evaluation` callback scores the returned batch."""
        return ScoringBatch(*self._collate(loaded, "val"))

    def test_step(self, loaded: Any, batch_index: int) -> ScoringBatch:  # type: ignore[override]
        return ScoringBatch(*self._collate(loaded, "test"))

    def predict_step(self, loaded: Any, batch_index: int) -> list[Scene]:
        batch = ScoringBatch(*self._collate(loaded, "predict"))
        return self.build_predictor().predict_batch(batch, TripletSelection())

    def _collate(self, loaded: Any, stage: Stage) -> Any:
        """A DataLoader that was built without a Trainer yields plain examples."""
        if isinstance(loaded[0], Example):
            return move_data_to_device(self.build_collator(stage)(loaded), self.device)
        return loaded

    def _get_data(self) -> SceneDataModule | None:
        return getattr(self.trainer, "datamodule", None)

    def _find_object_classifier(self) -> ObjectClassifier | None:
        return next((module for module in self.modules() if isinstance(module, ObjectClassifier)), None)

    # Checkpoints

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        """Omits the weights that are still those of the Hub."""
        state_dict = super().state_dict(*arguments, **options)
        weights.remove_hub_weights(self, state_dict)
        return state_dict

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        self._card_metrics = None
        return weights.load_with_hub_weights(self, state_dict, strict, assign)

    def build_checkpoint(self) -> Checkpoint:
        return Checkpoint(
            head=self.name,
            settings=msgspec.to_builtins(self.settings),
            pixels=self.pixels,
            words=msgspec.to_builtins(self.words),
            vocabulary=self.vocabulary,
            revisions=self.hub.revisions,
            preprocessing_version=self.hub.preprocessing_version,
            word_vectors=self.word_table.vectors if self.word_table else None,
            prompt_vectors=self.prompt_vectors,
            training_record=self.training_record,
            state_dict=dict(self.state_dict()),
            metrics=self._card_metrics,
        )

    def checkpoint(self) -> dict[str, Any]:
        """Return what `torch.save` must write for `vrdzoo.load`."""
        return self.build_checkpoint().as_dict()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # WeightAveraging puts its average, frozen weights included, in `state_dict`, and resumes from both.
        if "current_model_state" in checkpoint:
            checkpoint["current_model_state"] = weights.get_full_state_dict(self)
        checkpoint.update(self.checkpoint(), state_dict=dict(checkpoint["state_dict"]))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Migrate the checkpoint of a Trainer's `ckpt_path`."""
        format_version = checkpoint.get("format_version", CHECKPOINT_FORMAT_VERSION)
        if format_version == 1:  # its optimizer state has the parameters in another order
            raise InputError(
                "A Trainer cannot resume from vrdzoo 0.1.0. Fit or test the head of vrdzoo.load(FILE)."
            )
        for key in checkpoint.keys() & {"state_dict", "current_model_state"}:
            checkpoint[key] = weights.upgrade_state_dict(self, checkpoint[key], format_version)

    def load_checkpoint_weights(self, checkpoint: Checkpoint) -> None:
        self.load_state_dict(
            weights.upgrade_state_dict(self, checkpoint.state_dict, checkpoint.format_version)
        )
        self.training_record = checkpoint.training_record

    @classmethod
    def validate_checkpoint_head(cls, checkpoint: Checkpoint, path: AnyPath) -> None:
        """A subclass may load its parent's checkpoints."""
        if checkpoint.head not in ("", *map(get_head_name, cls.__mro__)):
            raise InputError(
                f"{path} holds a {checkpoint.head} head. Use model={checkpoint.head}, or its class."
            )

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, path: AnyPath, pixels: bool | None = None, **options: Any
    ) -> Self:
        """Return the head in eval mode. `path` is for error messages."""
        cls.validate_checkpoint_head(checkpoint, path)
        if pixels is False and checkpoint.pixels and cls.requires_trained_pixels:
            raise InputError(
                f"{path} was trained with pixels and needs them. Train with pixels=false instead."
            )
        if not checkpoint.vocabulary.predicates:
            raise InputError(f"{path} is pretrained but knows no predicates. Train from it with init={path}.")
        # Validated separately, or an untrusted file could set an option such as the cache directory.
        validate_settings(checkpoint.settings, cls.Settings, str(path))
        head = cls(
            checkpoint.vocabulary,
            pixels=checkpoint.pixels and pixels is not False,
            words=checkpoint.words,
            revisions=checkpoint.revisions,
            preprocessing_version=checkpoint.preprocessing_version,
            word_vectors=checkpoint.word_vectors,
            prompt_vectors=checkpoint.prompt_vectors,
            **checkpoint.settings | options,
        )
        try:
            head.load_checkpoint_weights(checkpoint)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except RuntimeError as error:
            raise InputError(f"{path} does not fit its own settings; copy it again. {error}") from None
        if head.pixels == checkpoint.pixels and not options.keys() & checkpoint.settings.keys():
            head._card_metrics = checkpoint.metrics
        return head.eval()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: AnyPath, map_location: torch.device | str | None = "cpu", **options: Any
    ) -> Self:
        """Load a checkpoint without unpickling any object. `options` override its settings."""
        return cls.from_checkpoint(read_checkpoint(checkpoint_path), checkpoint_path, **options).to(
            map_location
        )

    # The Hugging Face Hub. PyTorchModelHubMixin would save the frozen weights too.

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: AnyPath, **options: Any) -> Self:
        """Load a saved directory or `owner/name`. A name that looks like a path is not sent to the Hub."""
        download_options = {key: options.pop(key) for key in hub.DOWNLOAD_OPTIONS if key in options}
        path = resolve_checkpoint_path(pretrained_model_name_or_path, **download_options)
        return cls.from_checkpoint(read_checkpoint(path), pretrained_model_name_or_path, **options)

    def save_pretrained(self, save_directory: AnyPath, **options: Any) -> str | None:
        """Write config.json, model.safetensors and a model card. An existing model is not overwritten."""
        directory = Path(save_directory).expanduser()
        hub.validate_save_directory(directory)
        return super().save_pretrained(directory, **options)

    def _save_pretrained(self, save_directory: Path) -> None:
        hub.save_model_directory(self.build_checkpoint(), save_directory)

    def generate_model_card(self, **metadata: Any) -> ModelCard:
        return hub.build_model_card(self.build_checkpoint(), metadata)

    # Warm starts with `init=`

    @classmethod
    def get_inherited_settings(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the settings that the checkpoint's weights depend on."""
        return {
            name: checkpoint.settings[name]
            for name in ("predicate_loss", *cls.Settings.architecture_settings)
        }

    def should_inherit_weight(self, key: str) -> bool:
        return True

    def on_warm_start(self, checkpoint: Checkpoint, unused_modules: list[str]) -> None:
        """Called after all weights but those of `unused_modules` are copied."""

    def validate_initial_weights(self) -> None:
        """Raise if the settings require pretrained weights that were not loaded."""
