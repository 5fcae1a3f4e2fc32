"""Turn a model and a plan into decisions, as plain data, without touching a weight."""
