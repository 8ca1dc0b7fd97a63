"""Top-k pruning."""

from tersa.nn.reducers.base import Reduced, Reducer, Tokens


class TopK(Reducer):
    """Drops the tokens that the class token attends to least."""

    any_length = True

    def forward(self, tokens: Tokens, remove: int) -> Reduced:
        return self.dropped(tokens, tokens.class_attention, remove)
