"""Write a trained model as files that other programs serve."""
