"""From a model's name, a data set and a recipe to the trainer that fits them."""

import os
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from tersa.adapt.from_cnn import untrained_spec
from tersa.adapt.importer import ModelLike, import_vit
from tersa.adapt.source import Source
from tersa.data.boxes.drawn import ROLES
from tersa.data.boxes.examples import has_masks, read_scenes
from tersa.data.boxes.listing import NOT_PHOTOS, BoxListing
from tersa.data.dataset import Dataset, split_named
from tersa.data.examples import Examples, read_examples
from tersa.errors import TersaError
from tersa.jobs.kinds import reads_text
from tersa.jobs.result import check_size
from tersa.jobs.sources import open_model
from tersa.jobs.train.classify import ClassifierTrainer
from tersa.jobs.train.cluster import Cluster
from tersa.jobs.train.detect import DetectorTrainer
from tersa.jobs.train.language import TextTrainer
from tersa.jobs.train.network_student import NetworkStudent, classifier_spec, detector_spec
from tersa.jobs.train.recipe import TEXT_OPTIONS, Recipe
from tersa.jobs.train.text_workshop import TextWorkshop
from tersa.jobs.train.trainer import Trainer
from tersa.jobs.train.vit_student import ViTStudent
from tersa.models.networks.base import Network
from tersa.models.networks.spec import NetworkSpec
from tersa.models.preprocess import Preprocess
from tersa.models.sequence.spec import PIXEL_MODEL
from tersa.models.uniform import SIZES
from tersa.models.vit import ViT

NEEDS_CNN = "A detector needs a convolutional backbone, such as timm/resnet18.a1_in1k or uniform_s."


class Workshop:
    """Reads each data set once, and keeps the last two models."""

    def __init__(self, cluster: Cluster, preprocess: Preprocess | None = None) -> None:
        self.cluster, self.preprocess, self.notes = cluster, preprocess, list[str]()
        self._examples, self._scenes, self._boxes = cache(read_examples), cache(read_scenes), cache(BoxListing)
        self._text = TextWorkshop(cluster)
        self._reads_text: Callable[..., bool] = cache(reads_text)
        self._base: Callable[..., ViT | Network | NetworkSpec] = lru_cache(2)(self._open)

    def trainer(self, model: ModelLike, data: Path, recipe: Recipe) -> Trainer[Any] | TextTrainer:
        if not self._reads_text(model):
            return self._image_trainer(model, data, recipe)
        trainer = self._text.trainer(model, data, recipe)
        self._note(*trainer.corpus.notes)
        return trainer

    def _image_trainer(self, model: ModelLike, data: Path, recipe: Recipe) -> Trainer[Any]:
        """Data with boxes makes a detector, unless the model is a ViT or the recipe asks for a linear head."""
        recipe.refuse(TEXT_OPTIONS, "it is for language models")
        boxes = recipe.head != "linear" and (recipe.head is not None or bool(self._boxes(data)))
        if not boxes:
            self._examples(data, recipe.max_images)  # before a download
        base = self._base(model, recipe.pretrained)
        if isinstance(base, ViT) and boxes and recipe.head:
            raise TersaError(NEEDS_CNN)
        if boxes and not isinstance(base, ViT):
            return self._detector(base, data, recipe)
        examples = self._classes_beside_boxes(data, recipe) if boxes else self._examples(data, recipe.max_images)
        self._note(*examples.notes)
        if isinstance(base, ViT):
            student = ViTStudent(base, recipe, examples.classes, len(examples.train), self.cluster)
            return ClassifierTrainer(student, examples, self.cluster)
        spec = classifier_spec(_spec_of(base), recipe, examples.classes)
        return ClassifierTrainer(
            NetworkStudent(base, recipe, spec, len(examples.train), self.cluster), examples, self.cluster
        )

    def _classes_beside_boxes(self, data: Path, recipe: Recipe) -> Examples[Dataset]:
        refusal = TersaError(f"{data} is labelled with boxes, not classes. {NEEDS_CNN}")
        try:
            examples = self._examples(data, recipe.max_images)
        except TersaError as error:
            raise refusal from error
        if all(split_named(name) or name.casefold() in ROLES or name in NOT_PHOTOS for name in examples.classes):
            raise refusal
        return examples

    def _detector(self, base: Network | NetworkSpec, data: Path, recipe: Recipe) -> DetectorTrainer:
        if _spec_of(base).mixing:
            raise TersaError(NEEDS_CNN)
        recipe = recipe.with_defaults(head=_spec_of(base).head if _spec_of(base).detects else "fcos")
        wants_masks = recipe.head == "mask-rcnn"
        examples = self._scenes(self._boxes(data), recipe.max_images, wants_masks)
        masks, sizes = wants_masks and has_masks(examples.train), [scene.size for scene in examples.train]
        self._note(*examples.notes)
        if wants_masks and not masks:
            self._note("The labels have no masks, so Mask R-CNN learns only boxes.")
        spec = detector_spec(_spec_of(base), recipe, examples.classes, sizes, masks)
        return DetectorTrainer(NetworkStudent(base, recipe, spec, len(sizes), self.cluster), examples, self.cluster)

    def _open(self, model: ModelLike, pretrained: bool) -> ViT | Network | NetworkSpec:
        name = os.fspath(model) if isinstance(model, str | os.PathLike) and not Path(model).is_dir() else ""
        if name in (*SIZES, PIXEL_MODEL) or not pretrained:
            if (spec := untrained_spec(name)) is None:
                raise TersaError("Only UniForm and timm's CNNs, given by name, train with no pretrained weights.")
            return spec.model_copy(update={"preprocess": self.preprocess or spec.preprocess})
        opened = open_model(model, self.preprocess)
        if not isinstance(opened, Source):
            return opened
        check_size(opened.spec, None, False)
        self._note(*opened.notes)
        return import_vit(opened)

    def _note(self, *notes: str) -> None:
        self.notes += [note for note in notes if note not in self.notes]


def _spec_of(base: Network | NetworkSpec) -> NetworkSpec:
    return base.spec if isinstance(base, Network) else base
