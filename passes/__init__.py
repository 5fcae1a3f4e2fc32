"""Graph passes. They rewrite FX graphs and know nothing of training."""
