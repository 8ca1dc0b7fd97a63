"""TLinFormer and the plain transformer, as models of the transformers library."""

import transformers  # noqa: F401  # first, as Tersa's hook on it imports every module here
