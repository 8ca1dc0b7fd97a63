"""A cheap copy of a classifier, distilled from images that need no labels, which answers the easy ones."""
