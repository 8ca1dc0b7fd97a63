"""The errors that Tersa raises on purpose."""


class TersaError(ValueError):
    """Something that the user can put right. The message names the cause and the cure."""


class UnreadableImage(TersaError):
    """One file is of no use. A run over many names it and goes on."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
