"""Weight formats: how a frozen weight is encoded, stored, sharded and decoded."""
