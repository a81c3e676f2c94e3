"""`jaxspec chat`: its commands from a pipe, and its keys through a terminal."""

import io
import json
import os
import re

import pexpect
import pytest
from pexpect.fdpexpect import fdspawn

from jaxspec.cli.chat.terminal import message_reader
from jaxspec.errors import InputError
from tests.support.checkpoints import CHAT_TEMPLATE

SAMPLING = {"seed": 1, "max_tokens": 12, "ignore_eos": True}
COMMANDS = ["/help", "/clear", "/regen", "/system", "/set", "/read", "/image", "/save", "/load", "/bye"]


def turn(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def chat(command, tiny_model, tmp_path, monkeypatch):
    """Sends these lines, in the test's own folder. Gives the results and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*lines, flags=("--max-tokens", 12)):
        flags = "--draft", "none", "--json", "--seed", 1, "--ignore-eos", *flags
        status, out, err = command("chat", tiny_model, *flags, stdin="\n".join(lines).encode())
        assert status == 0, err
        return [json.loads(line) for line in out.splitlines()], err

    return run


def saved(path):
    return json.loads(path.read_text(encoding="utf-8"))["messages"]


def test_history_clear_system_and_bye(chat, engine):
    (first, second, third), err = chat(
        "One", "", "Two", "/system Be brief.", "/clear", "Three", "/system", "/bye", "No"
    )
    history = [turn("user", "One"), turn("assistant", first["text"]), turn("user", "Two")]
    assert second["token_ids"] == engine.generate(history, **SAMPLING).token_ids
    assert second["stats"]["cached_tokens"] >= first["stats"]["prompt_tokens"]
    assert third["token_ids"] == engine.generate("Three", system="Be brief.", **SAMPLING).token_ids
    assert err.endswith("Be brief.\n")


def test_regen_replaces_the_answer_with_another(chat, engine, tmp_path):
    (first, again), err = chat("/regen", "One", "/regen", "/save chat.json")
    assert again["token_ids"] == engine.generate("One", **SAMPLING | {"seed": 2}).token_ids != first["token_ids"]
    assert saved(tmp_path / "chat.json") == [turn("user", "One"), turn("assistant", again["text"])]
    assert "no question" in err


def test_set(chat, engine):
    changes = ["/set parameter temperature 1.5", "/set top-k=7", "/set max_tokens 5", "/set stats off"]
    refused = ["/set temperature hot", "/set top_p 2", "/set colour red", "/set reasoning deep", "/set stats 3"]
    (result,), err = chat(*changes, *refused, "/set min_p 0.5", "/set min_p default", "One", "/set")
    assert (
        result["token_ids"]
        == engine.generate("One", **SAMPLING | {"max_tokens": 5}, temperature=1.5, top_k=7).token_ids
    )
    assert err.count("jaxspec: ") == len(refused) and "a round" not in err
    assert "cut at 5 tokens" in err and "top_p = default" in err and "stats = off" in err


def test_read_sends_a_file_once_and_a_file_that_does_not_fit_is_dropped(chat, tmp_path):
    (tmp_path / "my notes.txt").write_bytes(b"caf\xe9\r\n/bye\r\n")
    (tmp_path / "long.txt").write_text("~" * 5000)
    _, err = chat("/read long.txt", "Lost", "/read absent.txt", "/read 'my notes.txt'", "One", "Two", "/save chat.json")
    questions = [message["content"] for message in saved(tmp_path / "chat.json")[::2]]
    assert questions == ["The file my notes.txt:\n\ncafé\n/bye\n\nOne", "Two"]
    assert "absent.txt" in err and "have been dropped" in err


def test_only_one_word_after_a_slash_is_a_command(chat, tmp_path):
    messages = ["/usr/bin/cc: not found", "/no_think Hello", " /clear"]
    _, err = chat("/HELP", "/frobnicate", *messages, "/clear the table", '"""a', "", '/bye"""', "/save chat.json")
    assert [message["content"] for message in saved(tmp_path / "chat.json")[::2]] == [*messages, "a\n\n/bye"]
    assert re.findall(r"(?m)^(/\w+).*  ", err) == COMMANDS
    assert f"/frobnicate is not a command. Use one of: {', '.join(COMMANDS)}." in err


def test_a_saved_chat_goes_on_as_if_it_had_never_stopped(chat, tmp_path):
    (_, whole), _ = chat("/system Réponds.", "Ça va ?", "/save chat.json", "Two")
    text = (tmp_path / "chat.json").read_text(encoding="utf-8")
    assert json.loads(text)["format_version"] == 1
    (tmp_path / "chat.json").write_text(text, encoding="utf-16", newline="\r\n")
    (_, resumed), _ = chat("Other", "/load chat.json", "Two")
    assert resumed["token_ids"] == whole["token_ids"]


def test_a_damaged_chat_is_refused_by_name_and_nothing_is_lost(chat, tmp_path):
    whole = {"format": "jaxspec-chat", "format_version": 1, "messages": [turn("system", "No."), turn("user", "Hi")]}
    files = {
        "cut.json": json.dumps(whole)[:-9],
        "newer.json": json.dumps(whole | {"format_version": 2}),
        "role.json": json.dumps(whole | {"messages": [turn("wizard", "Hi")]}),
        "none.json": json.dumps(whole | {"messages": None}),
        "surrogate.json": json.dumps(whole | {"messages": [turn("user", "Hi") | {"name": "\ud800"}]}),
        "deep.json": "[" * 100_000,
        "other.json": "[1]",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (result,), err = chat("One", *(f"/load {name}" for name in files), "/save other.json", "/save chat.json")
    assert re.findall(r"jaxspec: (\w+\.json)", err) == [*files, "other.json"]
    assert saved(tmp_path / "chat.json") == [turn("user", "One"), turn("assistant", result["text"])]
    assert (tmp_path / "other.json").read_text() == "[1]"


def test_room_is_made_before_an_answer_and_no_turn_is_lost(chat, tmp_path):
    results, err = chat("One", "far too long " * 300, *["Again"] * 6, "/save chat.json", flags=["-n", 200])
    assert [len(result["token_ids"]) for result in results] == [200] * 7
    assert results[1]["stats"]["prompt_tokens"] > 200
    assert (
        err.count("Shorten the prompt") == 1 and "no longer sees the oldest" in err and "end of the context" not in err
    )
    assert len(saved(tmp_path / "chat.json")) == 14


def test_an_answer_that_is_cut_says_so_and_regen_gives_it_more_room(chat):
    (_, cut, again), err = chat("/set max_tokens 300", "One", "/set max_tokens default", "Two", "/regen", flags=())
    assert err.count("cut at the end of the context, which holds 1,024 tokens") == 2
    assert cut["stats"]["prompt_tokens"] > 300 > again["stats"]["prompt_tokens"]


def test_a_piped_block_is_one_message_however_long_or_damaged(monkeypatch):
    block = "A line of a long text.\n" * 500_000
    data = f'"""\n{block}"""\n"""\né\n'.encode() + b'\xe9\nits end"""\nnext'
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    read = message_reader()
    assert read() + "\n" == block
    with pytest.raises(InputError, match="0xE9"):
        read()
    assert read() == "next"


# Makes stdin the process's own terminal, so that Ctrl-C becomes a signal, and then runs Python.
LOG_IN = "import os, sys; os.login_tty(0); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"


class Terminal:
    def __init__(self, start, *arguments, term="xterm"):
        ours, theirs = os.openpty()
        variables = {"TERM": term, "PROMPT_TOOLKIT_NO_CPR": "1", "NO_COLOR": ""}
        self.process = start("-c", LOG_IN, *arguments, stdin=theirs, variables=variables)
        os.close(theirs)
        self.child = fdspawn(ours, timeout=600)
        # prompt_toolkit asks the terminal to mark pastes when it starts to read.
        self._ready = rb"\x1b\[\?2004h" if term == "xterm" else rb"(^|\n)> $"
        self.wait(b"Ctrl-D")
        self.wait(self._ready)

    def wait(self, pattern):
        self.child.expect(pattern)
        assert b"Traceback" not in self.child.before
        return self.child.before

    def type(self, keys, until):
        """Presses the keys, and waits for `until` and then for the prompt. Gives what came before `until`."""
        self.child.send(keys)
        shown = self.wait(until)
        self.wait(self._ready)
        return shown

    def end(self, keys):
        self.child.send(keys)
        self.wait(pexpect.EOF)
        self.child.close()
        assert self.process.wait() == 0


@pytest.fixture
def terminal(endless_model, tmp_path, start):
    """Starts a chat whose model reasons when it is asked to."""
    thinking = "{% if enable_thinking %}<think>\n{% endif %}{# </think> #}"
    (tmp_path / "template.jinja").write_text(CHAT_TEMPLATE + thinking)
    flags = "-m", endless_model, "--context", 2**18, "--draft", "none", "--ignore-eos", "-n", 4
    flags += "--chat-template", tmp_path / "template.jinja"

    return lambda command, **options: Terminal(start, "-m", "jaxspec", command, *flags, **options)


ANSWERED = b"cut at 4 tokens"


def test_through_a_terminal(terminal, tmp_path):
    chat = terminal("generate")
    chat.type("\x1b[200~one\r\n\ttwo é\r/bye\x1b[201~\r", until=ANSWERED)
    chat.type("alt\x1b\renter\r", until=ANSWERED)
    chat.type("thrown away\x03", until=b"ends the chat")
    chat.type("/set reasoning high\r", until=b"reasoning = high")
    shown = chat.type("\x1b[A\x1b[A\r", until=b"4 tokens, ")
    assert b"\x1b[2m" in shown.removesuffix(b"\x1b[2m")  # The reasoning is dimmed, and then the statistics.

    chat.type("/set max_tokens default\r", until=b"max_tokens = default")
    chat.child.send("endless\r")
    chat.wait(rb"(\x1b\[2m.*?){20}")
    chat.type("\x03", until=rb"\(stopped\)")
    chat.type("/set max_tokens 4\r", until=b"max_tokens = 4")
    chat.type("after\r", until=ANSWERED)
    chat.type(f"/save {tmp_path / 'chat.json'}\r", until=b"Saved")
    chat.end("\x04")

    messages = saved(tmp_path / "chat.json")
    questions = [message["content"] for message in messages[::2]]
    assert questions == ["one\n\ttwo é\n/bye", "alt\nenter", "alt\nenter", "endless", "after"]
    assert len(messages[7]["reasoning_content"]) >= 20


@pytest.mark.oracle
def test_history_outlives_a_chat_and_a_plain_terminal_can_paste(terminal, tmp_path):
    chat = terminal("chat", term="dumb")
    chat.type("one\r\ttwo\rthree\r", until=ANSWERED)
    chat.type('"""\rquoted\r"""\r', until=ANSWERED)
    chat.type(f"/save {tmp_path / 'chat.json'}\r", until=b"Saved")
    chat.end("/bye\r")
    chat = terminal("chat")
    chat.type(f"/load {tmp_path / 'chat.json'}\r", until=b"Loaded")
    chat.child.send("back\\\r")
    chat.wait(b"back")
    chat.type("slash\r", until=ANSWERED)
    chat.child.send("\x12two")  # Ctrl-R searches.
    chat.wait(b"three")
    chat.type("\r\r", until=ANSWERED)
    chat.type(f"/save {tmp_path / 'chat.json'}\r", until=b"Saved")
    chat.end("\x04")
    questions = [message["content"] for message in saved(tmp_path / "chat.json")[::2]]
    assert questions == ["one\n\ttwo\nthree", "quoted", "back\nslash", "one\n\ttwo\nthree"]
