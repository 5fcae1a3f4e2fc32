import os
import subprocess
import sys

import PIL.Image
import pytest

from lorapass.cli.flags.plan import parse_targets
from tests.cli.runs import with_flags
from tests.support.checkpoints import write_rows

pytestmark = pytest.mark.usefixtures("without_weights")


def assert_refused(result, cause):
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rank 0", "--rank: rank=0"),
        ("--quant nf5", "Did you mean 'nf4'"),
        ("--targets (", "no valid regex"),
        ("--rnak 4", "--rank"),
        ("--plan typo.toml", "typo.toml: unknown plan key 'rnak'. Did you mean 'rank'"),
        ("--steps 0", "--steps 0"),
        ("--epochs inf", "--epochs inf"),
        ("--batch-size -1", "--batch-size -1"),
        ("--lr nan", "--lr nan"),
        ("--lr-schedule cosin", "Did you mean 'cosine'"),
        ("--warmup 2.5", "--warmup 2.5"),
        ("--max-grad-norm -1", "--max-grad-norm -1"),
        ("--eval-every 2", "needs --eval-data"),
        ("--max-length 2", "--max-length 2 leaves no labels"),
        ("--data broken.jsonl", "broken.jsonl, row 501"),
        ("--data empty.jsonl", "empty.jsonl is empty"),
        ("--data nested.jsonl", "nested.jsonl, row 1"),
        ("--prompt-column questoin", "Did you mean 'question'"),
        ("--eval-data broken.jsonl", "broken.jsonl, row 501"),
        ("--data .", "broken.jsonl, row 501"),
        ("--model ./absent", "absent"),
        ("--out typo.toml", "is a file"),
        ("--out typo.toml/run", "cannot write to --out"),
        ("--out=", "is empty"),
        ("--save-every 0", "--save-every 0"),
        ("--keep-checkpoints 0", "--keep-checkpoints 0"),
        ("--resume --overwrite", "cannot be used together"),
        ("--retune", "needs --resume"),
        ("--timeout 0", "--timeout"),
        ("--eval-split test", "needs --eval-data"),
        ("--keep-best", "--keep-best needs --eval-data, or --eval-fraction"),
        ("--patience 2", "--patience 2 needs --eval-data"),
        ("--patience 0 --eval-fraction 0.2", "--patience 0 is invalid"),
        ("--eval-fraction 1", "--eval-fraction 1.0 is invalid"),
        ("--eval-fraction nan", "--eval-fraction nan is invalid"),
        ("--eval-fraction 0.01", "of 10 rows leaves none to evaluate on"),
        ("--eval-fraction 0.99 --dp 2", "of 10 rows leaves none to train on"),
        ("--eval-fraction 0.2 --eval-data empty.jsonl", "cannot be used together"),
        ("--sample-prompts broken.jsonl", "broken.jsonl, row 501"),
        ("--sample-prompts empty.jsonl --tp 2", "empty.jsonl is empty"),
        ("--sample-prompts long.jsonl", "long.jsonl, row 2 (line 2): its 3,0"),
        ("--sample-prompts image.jsonl", "image.jsonl, row 1 (line 1): it has an image"),
        ("--log-to tensorboard,wanb", "Did you mean 'wandb'"),
        ("--config absent.toml", "cannot read the job file absent.toml"),
        ("--objective dop", "Did you mean 'dpo'"),
        ("--objective dpo", "row 1 (line 1): 'chosen' is missing"),
        ("--beta 0.1", "--beta is for --objective dpo or kto or orpo or grpo, not sft"),
        ("--max-new-tokens 5", "is for --sample-prompts or --objective grpo"),
        ("--objective dpo --beta 0", "--beta 0.0 is invalid"),
        ("--objective kto --batch-size 1", "--batch-size 1 is invalid"),
        ("--objective grpo", "needs --reward"),
        ("--reward score.py", "FILE.py:FUNCTION"),
        ("--reward absent.py:score", "there is no file absent.py"),
        pytest.param(f"--reward {'x' * 300}:score", "there is no file", id="long name"),
        ("--reward absent.py:score --generations 1", "--generations 1 is invalid"),
        ("--reward absent.py:score --pp 2", "--objective grpo cannot run with --pp 2"),
        ("--device gpu", "--device 'gpu' is invalid"),
    ],
)
def test_train_refuses_before_weights_load_and_leaves_nothing(
    cli, checkpoint, rows, tmp_path, monkeypatch, flags, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.toml").write_text("rnak = 4")
    (tmp_path / "broken.jsonl").write_text('{"text": "fine"}\n' * 500 + "{")
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "nested.jsonl").write_text('{"text": ' + "[" * 10**5)
    write_rows(tmp_path / "long.jsonl", [{"prompt": "Hi"}, {"prompt": "x" * 3000}])
    PIL.Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    (tmp_path / "image.jsonl").write_text('{"prompt": "What is it?", "image": "a.png"}')
    inputs = set(tmp_path.iterdir())
    train = ("train", "--model", checkpoint, "--data", rows, "--out", "a/b")
    result = cli(*with_flags(train, *flags.split()))
    assert_refused(result, cause)
    assert set(tmp_path.iterdir()) == inputs


def test_tensorboard_is_asked_for_before_weights_load(cli, checkpoint, rows, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    train = ("train", "--model", checkpoint, "--data", rows, "--out", tmp_path)
    assert_refused(cli(*train, "--tensorboard"), "pip install tensorboard")


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_folder_is_refused(cli, checkpoint, rows, tmp_path):
    (tmp_path / "run").mkdir(mode=0o500)
    result = cli("train", "--model", checkpoint, "--data", rows, "--out", tmp_path / "run")
    assert_refused(result, "Permission denied")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([" "], "PROMPT is empty"),
        (["\udcff"], "not valid UTF-8"),
        (["hi", "--temperature", "nan"], "--temperature nan"),
        (["hi", "--top-p", "0"], "--top-p 0.0"),
        (["hi", "--system", "\udcff"], "--system is not valid UTF-8"),
        ([], "either PROMPT or --prompts"),
        (["x" * 3000], "no room for an answer in the model's 2,048 positions"),
        (["hi", "--system-column", "s"], "need --prompts"),
        (["hi", "--adapter", "absent"], "--adapter absent"),
        pytest.param(["hi", "--adapter", "x" * 300], "is not a folder", id="long name"),
    ],
)
def test_generate_refuses_before_weights_load(cli, checkpoint, arguments, cause):
    assert_refused(cli("generate", "--model", checkpoint, *arguments), cause)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--memory lots", "--memory='lots'"),
        ("--gpu h10", "Did you mean 'h100'"),
        ("--ranks 0", "--ranks"),
        ("--ranks 4 --tp 3", "must be 4, which tp=3 forbids"),
    ],
)
def test_plan_refuses_bad_flags(cli, checkpoint, flags, cause):
    assert_refused(cli("plan", checkpoint, *flags.split()), cause)


def test_help_shows_only_what_exists(cli):
    shown = cli("--help").stdout + cli("train", "--help").stdout
    assert "--no-double-quant" in shown
    assert "--device" in shown


@pytest.mark.parametrize("before", [["--data"], ["--data", "rows"]])
def test_the_users_text_stays_text(cli, tmp_path, before):
    result = cli("train", "--model", "m", "--out", tmp_path, *before, "[/bold]\x1b]0;title\x07")
    assert_refused(result, r"[/bold]\x1b]0;title\x07")


@pytest.mark.parametrize(
    ("text", "targets"),
    [
        ("all-linear", "all-linear"),
        ("q_proj", ("q_proj",)),
        ("self_attn.q_proj, v_proj,", ("self_attn.q_proj", "v_proj")),
        (r".*\.\d{1,2}\.mlp.*", r".*\.\d{1,2}\.mlp.*"),
    ],
)
def test_targets_are_names_or_a_regex(text, targets):
    assert parse_targets(text) == targets


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("--help", 0),
        ("inspect m --rank 0", 2),
        ("train --model m --data absent.jsonl --out run", 2),
    ],
)
def test_help_and_early_refusals_do_not_import_torch(tmp_path, line, status):
    command = [sys.executable, "-X", "importtime", "-m", "lorapass", *line.split()]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert finished.returncode == status
    assert imported & {"click", "torch", "transformers"} == {"click"}
    assert "Traceback" not in finished.stderr
