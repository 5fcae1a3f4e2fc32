"""`generate` keeps transformers' arguments and results, with or without the compiled step."""

import concurrent.futures
import copy
import inspect

import pytest
import torch
import transformers

import lorapass
from lorapass.generation import steps
from lorapass.generation.native.runner import NativeRunner
from lorapass.runtime.kernels.cpu.blas import BlasKernel
from tests.generation.support import (
    assert_same_generation,
    cache_of,
    generate_with_both,
    model_pair,
    plain_model,
    prompts,
)
from tests.support.models import tiny_model
from tests.support.reference import Reference, transformed_pair

_DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.fixture(scope="module")
def pair():
    return model_pair("mistral")


@pytest.fixture
def rows_run(monkeypatch):
    """The number of rows in each run of the native step."""
    counts, run = [], NativeRunner._run

    def counting(self, calls, tokens, order):
        counts.append(len(tokens))
        run(self, calls, tokens, order)

    monkeypatch.setattr(NativeRunner, "_run", counting)
    return counts


@pytest.fixture
def captures(monkeypatch):
    made, capture = [], steps.capture_step
    monkeypatch.setattr(steps, "capture_step", lambda *args: made.append(1) or capture(*args))
    return made


def uncompiled(notices):
    return [each for each in notices() if "generate runs op by op" in each]


def with_cache(model, cache):
    takes = inspect.signature(model.forward).parameters
    return {"cache" if "cache" in takes else "past_key_values": cache}


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3},
        {"guidance_scale": 1.5},
        {"prefill_chunk_size": 3},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_a_way_to_decode_gives_transformers_tokens(pair, arguments, rows_run):
    batch = prompts((7,) if "guidance_scale" in arguments else (9, 4, 7))
    ours, theirs = generate_with_both(*pair, **batch, **arguments)
    assert ours.tolist() == theirs.tolist()
    assert len(rows_run) >= 7


def test_guessed_tokens_are_checked_and_taken_back(notices):
    ids = prompts((4,))["input_ids"].repeat(1, 3)
    ours, theirs = generate_with_both(*model_pair("llama"), inputs=ids, prompt_lookup_num_tokens=2)
    assert ours.tolist() == theirs.tolist()
    assert "assisted decoding" in uncompiled(notices)[0]


def test_a_prompt_that_attends_in_both_directions_is_left_to_the_model(rows_run):
    model, reference = model_pair("hrm_text")
    batch = prompts((6, 6))
    batch["token_type_ids"] = torch.ones_like(batch["input_ids"])
    for _ in range(2):
        assert_same_generation(model, reference, **batch)
    assert rows_run == [2] * 14


def test_embeddings_may_be_the_prompt(pair, rows_run):
    batch = prompts()
    embedded = pair[1].get_input_embeddings()(batch.pop("input_ids"))
    assert_same_generation(*pair, inputs_embeds=embedded, **batch)
    assert rows_run == [3] * 7


def test_padding_and_what_rows_share_are_not_computed(pair, rows_run):
    system, batch = prompts((6,), seed=1)["input_ids"][0], prompts((9, 7, 6))
    for row, length in enumerate((9, 7, 6)):
        batch["input_ids"][row, 9 - length :][:6] = system
    assert_same_generation(*pair, **batch, do_sample=True, num_return_sequences=2)
    assert rows_run[0] == 6 + 3 + 1


def test_finished_rows_are_dropped(pair, rows_run):
    batch = prompts()
    tokens = pair[1].generate(**batch, max_new_tokens=8)[:, 9:]
    ours, theirs = generate_with_both(*pair, **batch, eos_token_id=int(tokens[1, 1]))
    assert ours.tolist() == theirs.tolist()
    assert rows_run[2:] == (theirs[:, 10:] != 0).sum(0).tolist()
    assert rows_run[-1] < 3


@pytest.mark.parametrize("kernel", ["", "pytorch"], ids=["native", "graphs"])
@pytest.mark.parametrize("family", ["mistral", "lfm2"])
def test_a_users_cache_goes_from_turn_to_turn(family, kernel, monkeypatch, notices):
    monkeypatch.setenv("LORAPASS_KERNEL", kernel)
    conversations = []
    for model in model_pair(family):
        cache, batch = transformers.DynamicCache(config=model.config), prompts((5, 3))
        # The last turn's rows differ in length, which leaves padding in the middle.
        for turn in (prompts((3, 3), seed=1), prompts((2, 4), seed=2), prompts((1, 1))):
            ids = model.generate(
                **batch, max_new_tokens=5, min_new_tokens=5, **with_cache(model, cache)
            )
            mask = torch.nn.functional.pad(batch["attention_mask"], (0, 5), value=1)
            earlier = {"input_ids": ids, "attention_mask": mask}
            batch = {name: torch.cat([earlier[name], turn[name]], 1) for name in turn}
        assert type(cache) is transformers.DynamicCache
        conversations.append(ids.tolist())
    assert conversations[0] == conversations[1]
    assert not uncompiled(notices)


def test_a_recurrent_cache_may_be_reset_and_used_again():
    model, reference = model_pair("lfm2")
    cache = transformers.DynamicCache(config=model.config)
    for seed in range(2):
        cache.reset()
        batch = {"input_ids": prompts((5,), seed)["input_ids"].repeat(2, 1), "max_new_tokens": 6}
        ours = model.generate(**batch, **with_cache(model, cache))
        assert ours.tolist() == reference.generate(**batch).tolist()


def test_the_cache_is_whole_whenever_it_is_looked_at():
    model, reference = model_pair("llama")
    batch, lengths = prompts((5,)), []
    cache = transformers.DynamicCache(config=model.config)

    def look(ids, scores, **_):
        if ids.shape[1] % 2:
            lengths.append(copy.deepcopy(cache).layers[1].keys.shape[2])
        if ids.shape[1] == 10:
            raise KeyboardInterrupt
        return torch.zeros(1, dtype=torch.bool)

    with pytest.raises(KeyboardInterrupt):
        model.generate(
            **batch, max_new_tokens=8, stopping_criteria=[look], **with_cache(model, cache)
        )
    expected = reference.generate(**batch, max_new_tokens=5, return_dict_in_generate=True)
    assert lengths == [6, 8]
    torch.testing.assert_close(cache.layers[1].values, cache_of(expected).layers[1].values)


def test_under_blas_torch_multiplies_more_rows_than_one_pass_takes(monkeypatch):
    monkeypatch.setenv("LORAPASS_KERNEL", "blas")
    rows, forward, pair = set(), BlasKernel.forward, model_pair("llama")
    monkeypatch.setattr(
        BlasKernel, "forward", lambda self, x, *rest: rows.add(len(x)) or forward(self, x, *rest)
    )
    for length in (16, 17):
        assert_same_generation(*pair, **prompts((length,)))
    assert rows == {17}


def test_the_cache_grows_and_a_long_prompt_goes_in_pieces(pair, monkeypatch):
    monkeypatch.setattr("lorapass.generation.cache.buffers._SPARE_TOKENS", 2)
    monkeypatch.setattr("lorapass.generation.native.runner._PROMPT_TOKENS_AT_ONCE", 40)
    monkeypatch.setattr("lorapass.runtime.kernels.cpu.decoding._FEW_ROWS", 20)
    assert_same_generation(*model_pair("llama"), **prompts((50, 3, 21)), max_new_tokens=30)
    assert_same_generation(*pair, **prompts((3,) * 35), max_new_tokens=9)


@pytest.mark.parametrize("settings", [{}, {"dora": True}], ids=["lora", "dora"])
def test_one_step_follows_the_adapter_as_it_is_trained_or_switched_off(settings, captures):
    plain, batch = plain_model("llama"), prompts()
    model, reference = transformed_pair(plain, **settings)
    plan = lorapass.Plan(rank=4, alpha=6, **settings)
    assert_same_generation(model, reference.model.eval(), **batch)
    for parameter in model.parameters():
        parameter.data = parameter.data * (1.5 if parameter.requires_grad else 1)
    trained = Reference(plain, lorapass.adapter_state(model), plan).model.eval()
    with model.disable_adapter():
        assert_same_generation(model, Reference(plain, {}, plan).model.eval(), **batch)
    assert_same_generation(model, trained, **prompts((3, 8)))
    assert len(captures) == 1


def test_a_changed_module_or_layout_is_compiled_again(captures):
    model, reference = model_pair("llama")
    assert_same_generation(model, reference, **prompts())
    for each in (model, reference):
        each.model.layers[1].self_attn.scaling = 0.7
    assert_same_generation(model, reference, **prompts())
    model.model.norm.weight.data = model.model.norm.weight.data.repeat(2)[::2]
    reference.model.norm.weight.data = model.model.norm.weight.data.clone()
    assert_same_generation(model, reference, **prompts())
    assert len(captures) == 3


def test_an_answer_of_a_few_tokens_compiles_nothing(captures):
    assert_same_generation(*model_pair("llama"), **prompts(), max_new_tokens=3)
    assert not captures


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_default_precision_is_no_further_from_fp32_than_bf16_is(dtype, notices):
    plain, batch = plain_model("qwen3").to(dtype), prompts()
    model, reference = transformed_pair(plain, precision="auto", train_modules=["norm"])
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "norm" in name:
            parameter.data = plain.get_parameter(name).detach().float()
    ours = model.generate(
        **batch, max_new_tokens=6, output_logits=True, return_dict_in_generate=True
    )
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 5), value=1)
    whole = {
        "input_ids": ours.sequences[:, :-1],
        "attention_mask": mask,
        "position_ids": mask.cumsum(1) - 1,
    }
    exact = reference.model(**whole).logits[:, -6:]
    with torch.autocast("cpu", torch.bfloat16):
        rounded = reference.model(**whole).logits[:, -6:]
    assert (torch.stack(ours.logits, 1) - exact).norm() < (rounded - exact).norm()
    assert not uncompiled(notices)


@pytest.mark.parametrize("kernel", ["", "pytorch"], ids=["native", "graphs"])
def test_the_step_runs_under_autocast_and_is_not_rounded_by_it(kernel, monkeypatch, notices):
    monkeypatch.setenv("LORAPASS_KERNEL", kernel)
    model, reference = model_pair("llama")
    arguments = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    with torch.autocast("cpu", torch.bfloat16):
        ours = model.generate(**prompts((1, 1)), **arguments)
    exact = reference.generate(**prompts((1, 1)), **arguments)
    torch.testing.assert_close(ours.logits, exact.logits, atol=2e-4, rtol=2e-4)
    assert not uncompiled(notices)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_text"])
def test_the_step_continues_a_prompt_that_ran_under_a_trainers_autocast(family, notices):
    operations = pytest.importorskip("accelerate.utils.operations")
    model, reference = model_pair(family)
    in_bf16 = torch.autocast("cpu", torch.bfloat16)
    model.forward = operations.convert_outputs_to_fp32(in_bf16(model.forward))
    batch = prompts((6, 6))
    ours = model.generate(
        **batch, max_new_tokens=5, output_logits=True, return_dict_in_generate=True
    )
    exact = reference(ours.sequences[:, :-1]).logits[:, -5:]
    assert (torch.stack(ours.logits, 1) - exact).norm() < 0.05 * exact.norm()
    assert not uncompiled(notices)


def test_threads_generate_with_one_model_at_once(pair):
    batches = [prompts((4 + seed, 6), seed) for seed in range(3)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        found = pool.map(
            lambda batch: pair[0].generate(**batch, max_new_tokens=8).tolist(), batches
        )
    assert list(found) == [pair[1].generate(**each, max_new_tokens=8).tolist() for each in batches]


def test_a_hook_sees_every_token(notices):
    model, reference = model_pair("llama")
    assert_same_generation(model, reference, **prompts())
    for each in (model, reference):
        each.model.layers[0].register_forward_hook(lambda module, inputs, output: output * 2)
    assert_same_generation(model, reference, **prompts())
    assert "a hook on a LlamaDecoderLayer" in uncompiled(notices)[0]


@pytest.mark.parametrize(
    ("family", "settings", "arguments", "reason"),
    [
        ("llama", {}, {"output_hidden_states": True}, "output_hidden_states is asked for"),
        ("llama", {}, {"use_cache": False}, "without a cache"),
        ("llama", {}, {"cache_implementation": "static"}, "its attention_mask|StaticCache"),
        ("llama", {"rope_parameters": _DYNAMIC_ROPE}, {}, "reads a tensor's value"),
        ("bloom", {}, {}, "the model"),
    ],
)  # fmt: skip
def test_what_the_step_cannot_take_runs_op_by_op_with_a_notice(
    family, settings, arguments, reason, notices
):
    model, reference = transformed_pair(tiny_model(family, **settings))
    assert_same_generation(model, reference.model.eval(), **prompts(), **arguments)
    (told,) = uncompiled(notices)
    assert any(each in told for each in reason.split("|"))
