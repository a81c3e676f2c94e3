import pytest


def make_run(decode_tok_s=100.0, wall_ms=1000.0, token_ids=(1, 2, 3), joules=None, text="answer", **stats):
    defaults = {
        "decode_tok_s": decode_tok_s,
        "ttft_ms": 50.0,
        "prefill_tok_s": 800.0,
        "decode_ms": 900.0,
        "draft_ms": 0.0,
        "verify_ms": 900.0,
        "rounds": 10,
        "tokens_per_round": 1.0,
        "generated_tokens": 10,
        "drafted": 0,
        "accepted": 0,
        "drafted_by_position": (),
        "accepted_by_position": (),
        "peak_memory_mb": 400.0,
    }
    return {"text": text, "token_ids": list(token_ids), "wall_ms": wall_ms, "joules": joules, "stats": defaults | stats}


@pytest.fixture
def trial():
    """Builds a trial from the figures in which its plain and drafted runs differ from the defaults."""

    def build(plain=None, drafted=None, prompt=0, repeat=0, name="ngram"):
        runs = {"none": make_run(**plain or {}), name: make_run(**drafted or {})}
        return {"prompt": prompt, "repeat": repeat, "runs": runs}

    return build
