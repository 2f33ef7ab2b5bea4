"""Each lowering turns a problem into simpler ones, and the passes around them."""
