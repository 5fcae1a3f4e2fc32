"""What happens in a call of a transformed model."""
