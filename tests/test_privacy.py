"""What reaches a trace, and what a stranger's trace can do to a terminal. Every secret here is made up."""

import json
import stat
from pathlib import Path

import pytest

from nbguard.trace import folders, writer
from nbguard.trace.privacy import MASK, allowed_environment, mask, printable
from nbguard.trace.reader import parse

SECRET = "q7Zx41" * 6


@pytest.mark.parametrize(
    "form",
    [
        "login('hf_{}')",
        "sk-proj-{}",
        "git clone https://ghp_{}@example.com/a.git",
        "postgres://ann:{}@db/train",
        "train.py --hub_token {} --lr 1",
        "train.py --api-key={}",
        "WANDB_API_KEY={} python train.py",
        "%env KAGGLE_KEY={}",
        "%env WANDB_API_KEY {}",
        'os.environ["AWS_SECRET_ACCESS_KEY"] = "{}"',
        'os.environ.setdefault("HF_TOKEN", "{}")',
        "wandb.login(key='{}')",
        '{{"username": "ann", "key": "{}"}}',
        "password: {}",
        "curl -H 'Authorization: Bearer {}'",
        "curl -H 'X-Api-Key: {}' example.com",
        "curl -u ann:{} example.com",
        "https://example.com/a?X-Amz-Signature={}&b=1",
        "AccountName=a;AccountKey={};",
        "!ngrok config add-authtoken {}",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_secrets_are_masked_and_lines_keep_their_numbers(form):
    text = form.format(SECRET)
    assert SECRET[:8] not in mask(text)
    assert MASK in mask(text)
    assert mask(text).count("\n") == text.count("\n")


@pytest.mark.parametrize(
    "code",
    [
        "tokenizer = AutoTokenizer.from_pretrained('xlm-roberta-base')",
        "tokenizer.pad_token = '[PAD]'",
        "tokenizer.pad_token = tokenizer.eos_token",
        "from_pretrained(name, token=hf_token)",
        "train.py --max_tokens 512 --tokenizer_name bert-base-uncased",
        "sorted(rows, key=len)",
        "rows = table.sort(key='length')",
        "token = os.environ['HF_TOKEN']",
        'columns = ["token", "label"]',
        "KeyError: 'input_ids'",
        "https://example.com:8080/data?rows=54000",
    ],
)
def test_ordinary_code_is_left_fit_to_paste(code):
    assert mask(code) == code


def test_only_listed_environment_variables_are_kept():
    environment = {"PJRT_DEVICE": "TPU", "HF_TOKEN": SECRET, "HOME": "/home/ann", "PJRT_DEVICE_KEY": SECRET}
    assert allowed_environment(environment) == {"PJRT_DEVICE": "TPU"}


def test_every_string_of_a_record_is_masked_on_writing():
    text = f"hf_{SECRET}"
    line = writer.encode({"k": "error", "message": text, "frames": [{"file": "a.py", "line": 1, "source": text}]})
    assert SECRET.encode() not in line
    assert parse(line).frames[0].source == MASK


@pytest.mark.parametrize("code", ["\x1b[2J", "\x1b]0;title\x07", "\x1bc", "\x9b2J", "\x08", "\r", "\u202e", "\ud800"])
def test_control_codes_in_a_trace_do_not_survive_reading(code):
    fields = {"k": "settings", "values": {f"a{code}b": f"a{code}b"}}
    for text in next(iter(parse(json.dumps(fields).encode()).values.items())):
        assert text.replace("\n", "").isprintable()
        assert (text[0], text[-1]) == ("a", "b")


def test_other_languages_stay_readable():
    assert printable("模型\tданные\n🙂") == "模型\tданные\n🙂"


def test_run_folders_are_private_and_ignored_by_git(tmp_path, monkeypatch):
    monkeypatch.setenv("NBGUARD_DIR", str(tmp_path / "runs"))
    folder = Path(folders.create_run_folder())
    folders.save(folder, folders.REPORT_TEXT, "text")
    writer.append(str(folder / folders.TRACE), {"k": "end"})
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]
    assert (folder.parent / ".gitignore").read_text() == "*\n"


def test_a_folder_with_the_users_files_is_not_hidden_from_git(tmp_path, monkeypatch):
    (tmp_path / "train.py").touch()
    monkeypatch.setenv("NBGUARD_DIR", str(tmp_path))
    folders.create_run_folder()
    assert not (tmp_path / ".gitignore").exists()
