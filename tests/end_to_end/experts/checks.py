"""What the tests of experts share."""

from tests.support.models import tiny_model
from tests.support.reference import transformed_pair

# Where the router is an `nn.Linear`, the reference must be told.
UNQUANTIZED = ("lm_head", "router", "router.layer")


def sparse_model(family, implementation=None, **overrides):
    model = tiny_model(family, **{"num_hidden_layers": 1, **overrides})
    if implementation is not None:
        model.set_experts_implementation(implementation)
    return model


def sparse_pair(family, implementation=None, config=None, **settings):
    plain = sparse_model(family, implementation, **config or {})
    return transformed_pair(plain, UNQUANTIZED, **settings)
