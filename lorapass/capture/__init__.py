"""From a model to graphs: Dynamo for what runs, and a dry run for what must be decided first."""
