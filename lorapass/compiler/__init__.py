"""Decide what becomes of each linear, bind the model to that, and rewrite what Dynamo traces."""
