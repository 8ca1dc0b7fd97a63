"""Images and labels, as people keep them."""
