"""Commands as model cards write them for llama.cpp and Ollama."""

import json
import re
import shlex
from pathlib import Path

import pytest

import jaxspec


@pytest.fixture
def loaded(command, monkeypatch):
    """Runs a command line as far as loading. Gives the keyword arguments of the load, and stderr."""

    def run(line):
        seen = {}

        def load(model, draft, **options):
            seen.update(options, model=model, draft=draft)
            raise SystemExit(0)

        monkeypatch.setattr(jaxspec, "load", load, raising=False)
        monkeypatch.setattr("jaxspec.engine.load.load", load)
        status, _, err = command(*shlex.split(line))
        assert status == 0, err
        return seen, err

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("generate --hf-repo a/b-GGUF --hf-file b-q4.gguf -p Hi", {"model": "a/b-GGUF:b-q4.gguf"}),
        ("generate -hff sub/b.gguf -hf a/b:Q8_0 -p Hi", {"model": "a/b:sub/b.gguf"}),
        ("chat -hf a/b:Q8_0 --jinja --color -ngl 99 -fa -sm row -c 40960 --no-context-shift", {"context": 40960}),
        (
            "chat -m b.gguf --threads -1 --ctx-size 0 --n-gpu-layers 0",
            {"threads": None, "context": None, "device": "cpu"},
        ),
        ("chat --ctx_size=512 --cache-type-k q8_0 --cache-type-v q8_0", {"context": 512, "kv_type": "q8_0"}),
        (
            "chat b.gguf --rope-scaling yarn --rope-freq-scale 0.25 --yarn-orig-ctx 32768 --rope-freq-base 0",
            {"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 32768, "rope_freq_base": None},
        ),
        ("chat -hfd a/small --draft-max 8 --draft-min 1 -ngld 99", {"draft": ["a/small"], "max_draft_tokens": 8}),
        ("serve -hf a/b -a name --port 0 -ngl -1 -fa on -ub 2048 -b 2048 --jinja", {"model": "a/b", "device": "auto"}),
    ],
)
def test_loading_flags_are_honoured(loaded, line, expected):
    assert loaded(line)[0].items() >= expected.items()


def test_what_is_ignored_gets_one_notice(loaded):
    _, err = loaded("generate -p Hi -ngl 99 --jinja -fa on -ts 1,1 --mirostat 0 --mirostat-lr 2 -mg 0")
    [notice] = err.splitlines()
    assert re.fullmatch(r"Ignoring .* -ngl \(.*--jinja, -fa \(.*-ts, -mg \(.*--mirostat-lr \(.*", notice)


def test_every_flag_in_the_docs_is_accepted(command):
    page = (Path(__file__).parents[2] / "docs/llama-cpp.md").read_text()
    flags = set(re.findall(r"`(--?[a-z][a-z_-]*[a-z]|-[a-z])[ `]", page))
    assert len(flags) > 60
    for flag in flags - {"--alias", "-a", "--help"}:
        # The bad --top-p ends the command before anything is loaded.
        err = command("generate", "--top-p", 2, flag).err
        assert "unrecognized" not in err and "invalid" not in err and "ambiguous" not in err, flag


def test_request_flags_are_honoured(command, engine, tiny_model):
    theirs = shlex.split("-sys Brief. -p Hi --n-predict 20 -s 3 --repeat_penalty 1.3 --top_k 9 -r ee -ngl 99 --json")
    expected = engine.generate("Hi", system="Brief.", max_tokens=20, seed=3, repeat_penalty=1.3, top_k=9, stop="ee")
    assert json.loads(command("generate", "-m", tiny_model, *theirs).out)["token_ids"] == expected.token_ids


def test_escapes_and_the_penalties_window(command, engine, tiny_model):
    theirs = shlex.split(r"-e -p 'a\nb\\n' -n 20 -s 3 --repeat-penalty 9 --repeat-last-n 2 --json")
    expected = engine.generate("a\nb\\n", max_tokens=20, seed=3, repeat_penalty=9, repeat_last_n=2)
    assert json.loads(command("generate", "-m", tiny_model, *theirs).out)["token_ids"] == expected.token_ids


@pytest.mark.parametrize("flags", [["--reasoning-budget", 0], ["--chat-template-kwargs", '{"enable_thinking": false}']])
def test_turning_reasoning_off(command, engine, tiny_model, tmp_path, flags):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}{% if enable_thinking is false %} now{% endif %}")
    out = command(
        "generate", "Hi", "-m", tiny_model, "--chat-template", tmp_path / "t.jinja", "-n", 1, "--json", *flags
    ).out
    assert json.loads(out)["stats"]["prompt_tokens"] == len(engine.tokenizer.encode("Hi now"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("generate Hi -nosuch", "unrecognized arguments: -nosuch"),
        ("generate Hi -mxyz", "unrecognized arguments: -mxyz"),
        ("serve --mirostat 2", "--mirostat would change the answer"),
        ("chat --top-nsigma 2", "--top-nsigma would change the answer"),
        ("chat --context-shift", "--context-shift would change the answer"),
        ("chat --reasoning-budget -2", "--reasoning-budget is -2"),
        ("generate Hi -hff b.gguf", "-hf owner/repo"),
        ("generate Hi -m llama3.2:3b", r"Ollama.*huggingface\.co/models\?.*search=llama3\.2.*owner/repo:Q4_K_M"),
        ("chat qwen3", r"Ollama.*search=qwen3"),
        ("chat ollama.com/library/gemma3:4b", r"Ollama.*search=gemma3"),
    ],
)
def test_refusals(command, line, cause):
    status, _, err = command(*line.split())
    assert status == 2 and re.search(cause, err), err
