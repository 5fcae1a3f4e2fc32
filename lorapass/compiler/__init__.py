"""From a traced graph to a function: run the passes, and execute their result."""
