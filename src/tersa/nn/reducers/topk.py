"""Top-k pruning."""

from tersa.nn.reducers.base import Reduced, Reducer, Tokens, smallest, survivors, take


class TopK(Reducer):
    """Drops the tokens that the class token attends to least."""

    def forward(self, tokens: Tokens, remove: int) -> Reduced:
        gone = smallest(tokens.class_attention[:, self.prefix :], remove) + self.prefix
        kept, destinations = survivors(tokens.sizes, gone)
        return Reduced(take(tokens.values, kept), tokens.sizes.gather(1, kept), destinations)
