"""The commands on rows with images, beside transformers and PEFT."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.cli.runs import adapter_of, metrics_of
from tests.images import cases
from tests.images.cases import ROWS, messages_of, processor_of
from tests.support.checkpoints import save_checkpoint, write_rows
from tests.support.vision import picture

slow = pytest.mark.slow
EXACT = ("--quant", "none", "--precision", "fp32")


def succeeded(result):
    assert result.exit_code == 0, result.output
    return result


def answer_of(model, processor, messages):
    prompt = cases.encoded(processor, messages, add_generation_prompt=True)
    end = processor.tokenizer.eos_token_id
    tokens = model.generate(**prompt, max_new_tokens=5, do_sample=False, eos_token_id=end)
    answer = processor.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    return answer.lstrip(" ")


def test_preview_shows_the_images_tokens_as_untrained(cli, checkpoint_of, data):
    command = ("preview", data, "--model", checkpoint_of("llava"), "--rows", 1)
    assert "0.png, 24 x 16\n<|turn|>user\n<image>(x16)\nWhat" in succeeded(cli(*command)).stdout
    row = json.loads(succeeded(cli(*command, "--json")).stdout)
    assert row["text"].count("<image>") == 16 and row["trained"] == ["It is Paris.<|end|>"]
    assert row["images"] == [str(data.parent / "0.png")]


def test_bad_input_is_refused_before_the_weights(cli, checkpoint_of, tmp_path, without_weights):
    data = cases.write_data(tmp_path)
    train = ("train", "--data", data, "--out", tmp_path / "run", "--model")
    result = cli(*train, save_checkpoint(tmp_path / "text"))
    assert result.exit_code == 2 and "row 1 (line 1): it has an image, but" in result.stderr
    (tmp_path / "4.png").write_bytes((tmp_path / "4.png").read_bytes()[:100])
    result = cli(*train, checkpoint_of("llava"))
    assert result.exit_code == 2 and "row 5 (line 5): the image" in result.stderr
    result = cli("generate", "Q", "--image", tmp_path / "7.png", "--model", checkpoint_of("llava"))
    assert result.exit_code == 2 and "--image: cannot read the image" in result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        pytest.param(("--pp", 2), "--pp cannot divide a model that reads images", marks=slow),
        (("--objective", "grpo", "--reward", "reward.py:one"), "row 1 (line 1): it has an image"),
        (("--image-settings", "512"), "is not a JSON object"),
        (("--image-settings", '{"do_image_spliting": false}'), "'do_image_splitting'?"),
        (("--image-settings", '{"trust_remote_code": true}'), "has no setting"),
    ],
)
def test_what_images_cannot_do_is_refused_before_the_weights(
    cli, checkpoint_of, data, tmp_path, monkeypatch, without_weights, flags, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reward.py").write_text("def one(completions, **_): return [1] * len(completions)")
    result = cli(
        "train", "--model", checkpoint_of("idefics3"), "--data", data, "--out", "run", *flags
    )
    assert result.exit_code == 2 and cause in result.stderr, result.output


def test_a_setting_that_the_processor_would_ignore_is_refused(cli, checkpoint_of, data, tmp_path):
    path = (
        shutil.copytree(checkpoint_of("qwen2_vl"), tmp_path / "base") / "preprocessor_config.json"
    )
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_pixels": 1024}))
    preview = ("preview", data, "--model", path.parent, "--rows", 1, "--json", "--image-settings")
    result = cli(*preview, '{"size": {"shortest_edge": 64, "longest_edge": 128}}')
    assert result.exit_code == 2 and "overrules 'size'" in result.stderr
    assert succeeded(cli(*preview, '{"max_pixels": 128}')).stdout.count("<|image_pad|>") == 1


@slow
def test_image_settings_stay_with_the_run(cli, checkpoint_of, tmp_path):
    checkpoint, data, run = checkpoint_of("idefics3"), cases.write_data(tmp_path), tmp_path / "run"
    # With one row in a batch, some steps have no image, and the tower no gradient.
    train = ("train", "--model", checkpoint, "--data", data, "--eval-data", data, "--out", run)
    train += (*EXACT, "--batch-size", 1, "--lr", 0.01, "--steps", 7, "--save-every", 4)
    one_tile = ("--image-settings", '{"do_image_splitting":false}')
    succeeded(cli(*train, *one_tile))
    trained = adapter_of(run)
    shutil.rmtree(run / "checkpoints" / "step-00000007")
    assert "--image-settings is not set, but" in cli(*train, "--resume").stderr
    succeeded(cli("train", "--config", run / "job.toml", "--resume"))
    assert adapter_of(run) == trained

    code = (run / "README.md").read_text().split("```python")[1].split("```")[0]
    exec(code.replace("path/to/this/folder", run.as_posix()), card := {})
    model, processor = card["model"], card["processor"]
    assert not processor.image_processor.do_image_splitting
    loss = pytest.approx(cases.reference_loss(model, processor, ROWS).item(), rel=1e-5)
    assert metrics_of(run)[-1]["eval_loss"] == loss
    figures = cli("evaluate", "--adapter", run, "--data", data, "--json", "--batch-size", 7, *EXACT)
    assert json.loads(succeeded(figures).stdout)["loss"] == loss
    answer = answer_of(model, processor, messages_of(ROWS[4])[:1]) + "\n"
    flags, image = ("--adapter", run, "--max-new-tokens", 5, *EXACT), tmp_path / "4.png"
    assert succeeded(cli("generate", "What is it?", "--image", image, *flags)).stdout == answer
    assert succeeded(cli("chat", *flags, stdin=f"/image {image}\nWhat is it?\n")).stdout == answer
    succeeded(cli("merge", "--adapter", run, "--out", tmp_path / "merged"))
    assert not processor_of(tmp_path / "merged").image_processor.do_image_splitting
    served = succeeded(cli("export", "--adapter", run, "--format", "vllm", "--out", tmp_path / "v"))
    assert """--mm-processor-kwargs '{"do_image_splitting": false}'""" in served.stderr

    picture(9, cases.SIZES[4]).save(image)
    assert "other tokens or images" in cli(*train, *one_tile, "--resume").stderr


@slow
@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_a_run_is_resumed_evaluated_asked_and_merged(cli, checkpoint_of, data, tmp_path, family):
    checkpoint, run = checkpoint_of(family), tmp_path / "run"
    train = ("train", "--model", checkpoint, "--data", data, "--eval-data", data, "--out", run)
    train += (*EXACT, "--batch-size", 7, "--lr", 0.01, "--steps", 3, "--save-every", 2)
    succeeded(cli(*train, "--sample-prompts", data, "--max-new-tokens", 5))
    trained = adapter_of(run)
    shutil.rmtree(run / "checkpoints" / "step-00000003")
    succeeded(cli(*train, "--resume"))
    assert adapter_of(run) == trained

    peer, processor = cases.peft_model(checkpoint, run).eval(), processor_of(checkpoint)
    towers = [p for n, p in peer.named_parameters() if "vis" in n and "lora_B" in n]
    assert towers and all(each.any() for each in towers)
    loss = pytest.approx(cases.reference_loss(peer, processor, ROWS).item(), rel=1e-5)
    assert metrics_of(run)[-1]["eval_loss"] == loss
    figures = cli("evaluate", "--adapter", run, "--data", data, "--json", "--batch-size", 7, *EXACT)
    assert json.loads(succeeded(figures).stdout)["loss"] == loss

    answers = [answer_of(peer, processor, messages_of(row)[:1]) for row in ROWS]
    flags = ("--adapter", run, "--max-new-tokens", 5, *EXACT)
    lines = succeeded(cli("generate", "--prompts", data, *flags)).stdout.splitlines()
    assert [json.loads(line)["answer"] for line in lines] == answers

    succeeded(cli("merge", "--adapter", run, "--out", tmp_path / "merged"))
    merged = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    assert cases.reference_loss(merged, processor_of(tmp_path / "merged"), ROWS).item() == loss


@slow
@pytest.mark.parametrize("family", ["llava", "qwen2_vl", "gemma3", "qwen3_5"])
def test_generate_and_chat_answer_as_transformers_does(cli, checkpoint_of, data, family):
    checkpoint, folder = checkpoint_of(family), data.parent
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint)
    flags, processor = (
        ("--model", checkpoint, "--max-new-tokens", 5, *EXACT),
        processor_of(checkpoint),
    )
    images = ("--image", folder / "2.png", "--image", folder / "3.png")
    result = succeeded(cli("generate", "Is <image> like <image>?", *images, *flags))
    assert result.stdout == answer_of(model, processor, messages_of(ROWS[3])[:1]) + "\n"

    messages, printed = [], ""
    for row in (ROWS[2], ROWS[4], ROWS[5]):
        messages.append(messages_of(row)[0])
        printed += (answer := answer_of(model, processor, messages)) + "\n"
        messages.append({"role": "assistant", "content": answer})
    lines = f"Hello there\n/image {folder / '4.png'}\nWhat is it?\nWhat is it?\n"
    assert succeeded(cli("chat", *flags, stdin=lines)).stdout == printed


@slow
def test_text_alone_adapts_no_tower_but_a_run_that_did_resumes(
    cli, checkpoint_of, tmp_path, monkeypatch
):
    train = ("train", "--model", checkpoint_of("llava"), "--data", write_rows(tmp_path / "a.jsonl"))

    def adapts_tower(run, *flags):
        succeeded(cli(*train, "--out", tmp_path / run, "--save-every", 1, *flags))
        keys = load_file(tmp_path / run / "adapter_model.safetensors")
        cases.peft_model(checkpoint_of("llava"), tmp_path / run)
        return any("vision_tower" in key or "projector" in key for key in keys)

    assert not adapts_tower("new", "--steps", 1)
    with monkeypatch.context() as released:
        released.setattr("lorapass.execution.modality.plan_for_text", lambda _, plan: plan)
        assert adapts_tower("old", "--steps", 1)
    assert adapts_tower("old", "--steps", 2, "--resume")


@slow
def test_pairs_are_scored_with_their_images(cli, checkpoint_of, data, tmp_path):
    checkpoint, sides = checkpoint_of("llava"), {"chosen": ROWS[4][1], "rejected": "No."}
    pair = {"prompt": ROWS[4][0][1], "image": str(data.parent / "4.png"), **sides}
    train = ("train", "--model", checkpoint, "--data", write_rows(tmp_path / "pairs.jsonl", [pair]))
    succeeded(cli(*train, "--out", tmp_path / "run", "--steps", 1, *EXACT))
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint)
    batch = cases.reference_batch(processor_of(checkpoint), ROWS[4])
    with torch.no_grad():
        logprob = -model(**batch).loss * (batch["labels"] != -100).sum()
    assert metrics_of(tmp_path / "run")[0]["logps/chosen"] == pytest.approx(
        float(logprob), rel=1e-5
    )
