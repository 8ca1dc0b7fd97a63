"""The output folder of transformers' Trainer, which is easily taken for the model."""

from pathlib import Path

from tersa.errors import TersaError


def refuse_checkpoints(name: str) -> None:
    """Which one is meant, the last or the best, is the user's choice."""
    if not Path(name, "config.json").exists() and (found := list(Path(name).glob("checkpoint-*/config.json"))):
        last = max((config.parent for config in found), key=lambda folder: (len(folder.name), folder.name))
        raise TersaError(f"{name} holds checkpoints, but no final model. Pass one of them; the last is {last}.")
