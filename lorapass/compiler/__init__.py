"""From a traced graph to a function: choose the target and the passes, and run them."""
