"""A plan's ranks: their groups, their agreement, and their shares of a batch."""
