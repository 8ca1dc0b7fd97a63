"""How to serve a folder, as its card says it. Nothing here needs more than a server has."""

from tersa.progress import printable


def serving_text(recipe: str) -> str:
    """From pictures, and from pixels."""
    return f"""In this folder:

```python
import tersa

rows = tersa.Predictor(".")(["cat.jpg"])
```

Or prepare `pixels` yourself, as `preprocess` in `tersa.json` says, with the shape (1, channels, height, width).
If that file has a `signature`, give them its layout, type and batch:

```python
{recipe}
```"""


def serving_card(name: str, verdict: str, recipe: str) -> str:
    """Writes the card of an exported folder."""
    return f"""# {as_code(name)}, for a server

Tersa made this model from {as_code(name)}, whose licence applies to it, as does that of any draft in it.
{as_code(verdict) if verdict else ""}

## Installing

TERSA stands for Tersa's wheel, a clone of it, or its git URL.

```sh
pip install -r requirements.txt
pip install --no-deps TERSA
tersa predict . photos/
```

## Serving it

{serving_text(recipe)}
"""


def as_code(text: str) -> str:
    """In which Markdown obeys nothing."""
    return "`" + printable(text).replace("`", "'") + "`"
