"""What other libraries ask of a transformed model: their trainers, and their ways to save."""
