"""What is known of the next prompt is read before it comes, and other prompts are not read twice."""

import queue
import threading
import time

import pytest

import jaxspec
from jaxspec.engine import scheduler
from jaxspec.engine.options import Request
from jaxspec.engine.session import Session
from jaxspec.progress import PromptBar
from tests.support.drafters import outcome
from tests.support.families import family_folder

# As with a model that reasons, an answer is not shown as it was written.
TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}<{{ m.role }}>{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}</>
{%- endfor %}<assistant>hm"""
SAMPLED = {"temperature": 0.9, "seed": 3, "ignore_eos": True, "max_tokens": 60}
QUESTION = {"role": "user", "content": "Where did the ferry go?"}
NEXT = {"role": "user", "content": "~ And then?"}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    (template := tmp_path_factory.mktemp("chat") / "template.jinja").write_text(TEMPLATE)
    return lambda model, **options: jaxspec.load(model, "none", chat_template=template, **options)


def finish_reading():
    for thread in threading.enumerate():
        if thread.name == "jaxspec-read-ahead":
            thread.join()


def unread_text(engine, chat, result):
    return engine.tokenizer.decode(engine.tokenizer.encode_chat(chat)[result.stats.cached_tokens :])


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_the_next_turn_reads_only_itself(load, tiny_model, family):
    engine = load(tiny_model if family == "llama" else family_folder(family))
    chat = [QUESTION, engine.generate([QUESTION], **SAMPLED).as_message()]
    engine.read_ahead(chat)
    finish_reading()
    warm = engine.generate([*chat, NEXT], **SAMPLED)
    assert unread_text(engine, [*chat, NEXT], warm) == "~ And then?</><assistant>hm"
    engine.reset()
    assert outcome(engine.generate([*chat, NEXT], **SAMPLED)) == outcome(warm)


def test_reading_ahead_takes_nothing_from_a_prompt_that_goes_on_otherwise(tiny_model):
    engine = jaxspec.load(tiny_model, "none")
    first = engine.generate([QUESTION], max_tokens=1, logit_bias={engine.tokenizer.encode("~")[-1]: 100})
    engine.read_ahead([QUESTION, first.as_message()])
    finish_reading()
    second = engine.generate([QUESTION, {"role": "assistant", "content": "^"}, NEXT], max_tokens=1)
    assert second.stats.cached_tokens == first.stats.prompt_tokens


def test_a_call_waits_for_one_short_chunk_at_most(load, tiny_model, monkeypatch):
    engine, read, chunks, started = load(tiny_model), Session.read_chunk, [], threading.Event()

    def slowly(session, stop, most, slot):
        chunks.append(most)
        started.set()
        time.sleep(0.05)
        return read(session, stop, most, slot)

    monkeypatch.setattr(Session, "read_chunk", slowly)
    engine.read_ahead([{"role": "user", "content": "~" * 900}])
    started.wait()
    [answer] = engine.prepare([5, 6], Request(max_tokens=1))
    before = len(chunks)
    list(engine.run([answer]))
    finish_reading()
    assert set(chunks[:-1]) == {scheduler._IDLE_CHUNK} and len(chunks) <= before + 2 < 900 / 32


@pytest.mark.parametrize("cache_prompt", [True, False])
def test_a_stepping_engine_reads_ahead_by_itself(load, tiny_model, cache_prompt):
    engine = load(tiny_model, parallel=4)

    def ask(chat, **options):
        [answer], chunks = engine.prepare(chat, Request(**SAMPLED, **options)), queue.SimpleQueue()
        engine.submit(answer, chunks.put)
        while not (chunk := chunks.get(timeout=120)).result:
            pass
        return chunk.result

    with engine.stepping():
        chat = [QUESTION, ask([QUESTION], cache_prompt=cache_prompt).as_message(), NEXT]
        for _ in range(5):  # It may look idle between two steps.
            while time.sleep(0.01) or not engine._scheduler.is_idle:
                pass
        second = ask(chat)
    assert unread_text(engine, chat, second).startswith("~ And" if cache_prompt else "<user>Where")


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
def test_a_system_prompt_is_reused_at_the_second_request(load, family):
    engine, system = load(family_folder(family)), "~" * 400
    first, second = (engine.generate(sign * 300, system=system, **SAMPLED) for sign in "^|")
    assert (first.stats.cached_tokens, second.stats.cached_tokens) == (0, 384)  # The whole pages of 414 tokens.
    engine.reset()
    assert outcome(engine.generate("|" * 300, system=system, **SAMPLED)) == outcome(second)


def test_forbidding_calls_in_a_loop_keeps_its_prefix(load, tiny_model):
    engine, tools = load(tiny_model), [{"type": "function", "function": {"name": "stock", "parameters": {}}}]
    call = {"role": "assistant", "tool_calls": [{"name": "stock", "arguments": {}}]}
    loop = [QUESTION, call, {"role": "tool", "content": "90"}]
    usual, last = (engine.generate(loop, tools=tools, tool_choice=each, **SAMPLED) for each in ("auto", "none"))
    assert last.stats.cached_tokens == usual.stats.prompt_tokens - 1
    assert engine.generate([QUESTION], tools=tools, tool_choice="none", max_tokens=1).stats.cached_tokens == 0


def test_progress_counts_the_prompt_from_its_cached_part_on(plain):
    plain.reset()
    plain.generate([7] * 100, max_tokens=1)
    [answer], seen = plain.prepare([7] * 700, Request(max_tokens=2, logprobs=0)), []
    answer.on_progress = seen.append
    list(plain.run([answer]))
    assert [each[:3] for each in seen] == [(700, 100, done) for done in (100, 356, 612, 700)]


def test_only_a_slow_prompt_shows_its_progress_with_the_time_left(capsys):
    for seconds in (0.1, 10):
        bar = PromptBar()
        for done in (100, 350, 600, 1100):
            bar.update(1100, 100, done, seconds * (done - 100) / 1000)
        shown = capsys.readouterr().err
        assert ("600 of 1,100 tokens, 5 s left" in shown) if seconds == 10 else not shown
