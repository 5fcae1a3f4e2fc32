"""Leave out the tokens that the loss cannot depend on: padding, and unlabelled ones at the end."""
