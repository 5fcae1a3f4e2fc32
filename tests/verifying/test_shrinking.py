import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import lorapass
from lorapass.verifying.depth import with_fewer_layers
from lorapass.verifying.shrinking import shrunken_configs
from lorapass.verifying.subjects import parameter_count, shrunken_model


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 40), st.integers(1, 8), st.sampled_from([64, 80, 128]), st.integers(1, 8))
def test_heads_keep_their_ratio_and_how_the_ranks_divide_them(shared, group, size, ranks):
    heads = shared * group
    config = transformers.LlamaConfig(
        hidden_size=heads * size, num_attention_heads=heads, num_key_value_heads=shared
    )
    small = next(shrunken_configs(config, 3, ranks))
    assert small.num_attention_heads == group * small.num_key_value_heads
    assert small.hidden_size == small.num_attention_heads * small.head_dim
    assert small.num_hidden_layers == 3 and small.head_dim % 2 == 0
    for name in ("num_attention_heads", "num_key_value_heads"):
        before, after = getattr(config, name), getattr(small, name)
        assert (before % ranks == 0, before < ranks) == (after % ranks == 0, after < ranks)
        assert before == after or before % 2 == 0


def test_each_kind_of_layer_stays_and_numbers_of_layers_follow():
    fields = {
        "num_hidden_layers": 12,
        "layer_types": ["sliding", "sliding", "full"] * 4,
        "first_k_dense_replace": 2,
        "cross_attention_layers": [7, 10],
    }
    assert with_fewer_layers(fields, least=2, of_each=1) == {
        "num_hidden_layers": 4,
        "layer_types": ["sliding", "full", "sliding", "sliding"],
        "first_k_dense_replace": 1,
        "cross_attention_layers": [3],
    }


@pytest.mark.parametrize(("schedule", "layers"), [("1f1b", 4), ("interleaved", 8)])
def test_a_7b_config_gives_a_small_model_with_a_layer_for_each_stage(schedule, layers):
    config = transformers.Qwen2Config(attention_dropout=0.1)
    model = shrunken_model(config, lorapass.Plan(pp=4, schedule=schedule))
    assert len(model.model.layers) == layers and parameter_count(model) < 10**6
    attention = model.model.layers[0].self_attn
    assert attention.q_proj.bias.all() and attention.attention_dropout == 0
    assert config.num_hidden_layers == 32
