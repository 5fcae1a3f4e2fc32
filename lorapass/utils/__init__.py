"""Small helpers that know nothing of plans or graphs."""
