"""The intermediate representation: programs, types, ops and their text."""
