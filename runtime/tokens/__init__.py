"""A batch's tokens at run time: one description, from which each kernel gets its arguments."""
