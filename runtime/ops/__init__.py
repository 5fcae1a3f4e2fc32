"""The ops that passes put into graphs, each with its backward."""
