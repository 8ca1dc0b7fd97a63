"""Options that a user gave, as a pydantic model."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from tersa.errors import TersaError

Options = TypeVar("Options", bound=BaseModel)


def checked(kind: type[Options], options: Mapping[str, Any]) -> Options:
    """Builds the options, and words their first problem for the user."""
    try:
        return kind(**options)
    except ValidationError as error:
        problem = error.errors()[0]
        expected = problem["msg"].removeprefix("Input ")
        raise TersaError(f"{problem['loc'][0]} {expected}, not {problem['input']!r}.") from error


def first_problem(error: ValidationError) -> str:
    """Names the field and the cause of the first validation error."""
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc'])) or 'top level'}: {problem['msg']}"
