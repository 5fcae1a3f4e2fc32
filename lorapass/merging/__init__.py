"""Add an adapter to the weights of its base."""
