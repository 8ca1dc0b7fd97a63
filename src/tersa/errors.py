"""The errors that Tersa raises on purpose."""


class TersaError(ValueError):
    """Something that the user can put right. The message names the cause and the cure."""


class UnreadableImage(TersaError):
    """One file is of no use. A run over many names it and goes on."""


class UnclearScores(TersaError):
    """A model's outputs could be probabilities, or logits."""


class Unsupported(TersaError):
    """A model cannot be rebuilt as one of ours. A job that can run it as it is goes on, and reports the `cause`."""

    def __init__(self, cause: str, cure: str = "") -> None:
        super().__init__(f"{cause} {cure}".strip())
        self.cause = cause


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def more_than_boxes(name: str) -> TersaError:
    """Makes the one error for a detector with a mask head, keypoints or rotated boxes."""
    return TersaError(
        f"{name} gives each object a mask, keypoints or a rotated box. A budget on upright boxes would not cover "
        "those, so Tersa does not take it. Pass a detector that gives only boxes."
    )
