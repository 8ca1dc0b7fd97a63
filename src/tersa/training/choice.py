"""What a model and its data are trained for."""

from typing import Any

from tersa.data.training import TrainingData
from tersa.kinds import Kind
from tersa.kinds.language import causal
from tersa.training.boxes import Detection
from tersa.training.classes import Classification
from tersa.training.cluster import Cluster
from tersa.training.images import ImageTask
from tersa.training.kv_fit import KvFit
from tersa.training.recipe import KvRecipe, Options, TextRecipe
from tersa.training.text import LanguageModelling


def choose_task(
    model: Kind, data: TrainingData, options: Options, cluster: Cluster
) -> ImageTask[Any] | LanguageModelling:
    """Data with boxes makes a detector, unless the model cannot be one or the options ask for a linear head."""
    if model.takes == "text" and options.kv_budget is not None:
        return KvFit(causal(model), data, KvRecipe.of(options, "a fit to --kv-budget"), cluster)
    if model.takes == "text":
        return LanguageModelling(causal(model), data, TextRecipe.of(options, "a language model"), cluster)
    if pixel_range := options.pixel_range or model.given.pixel_range:
        options = options.model_copy(update={"pixel_range": pixel_range})
    detects = options.head != "linear" if options.head else model.can_detect and data.boxes
    return (Detection if detects else Classification)(model, data, options, cluster)
