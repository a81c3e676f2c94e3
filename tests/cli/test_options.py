"""An option is defined once, and a message calls it what its reader does."""

import json
import subprocess
import sys
from unittest import mock

import pytest

import jaxspec
from jaxspec.engine.options import Request
from jaxspec.errors import named, naming_fields, naming_flags
from jaxspec.serving.backend import Backend
from jaxspec.serving.errors import ApiError
from jaxspec.serving.events import Generation

# Runs the package with one more line in `Sampling`, and nothing else changed.
WITH_A_NEW_OPTION = """
import argparse, importlib.util, json, sys

spec = importlib.util.find_spec("jaxspec.engine.options")
line = '    patience: int | None = option("new", within=(1, 9), flags=["-pa"], fields=["wait"])\\n'
source = spec.loader.get_source(spec.name).replace("    ignore_eos: bool", line + "    ignore_eos: bool")
options = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
exec(source, vars(options))

from jaxspec import InputError, generate, serve
from jaxspec.cli import flags
from jaxspec.cli.chat.commands import SETTINGS
from jaxspec.serving.errors import ApiError
from jaxspec.serving.fields import parse
from jaxspec.serving.protocols import chat, completions, messages, responses

seen = {"keyword": options.Request(patience=3).patience, "set": "patience" in SETTINGS, "flags": [], "fields": []}
try:
    options.Request(patience=10)
except InputError as error:
    seen["check"] = str(error)
for command, flag in (generate, "--patience"), (serve, "-pa"):
    command.add_arguments(parser := argparse.ArgumentParser())
    seen["flags"].append(flags.request_of(parser.parse_args([flag, "4"])).patience)
turns = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}
bodies = {chat.ChatBody: turns, messages.Messages: turns}
for kind, body in (bodies | {completions.Completion: {"prompt": "Hi"}, responses.Responses: {"input": "Hi"}}).items():
    try:
        parse(kind, body | {"wait": 10})
    except ApiError as error:
        given = parse(kind, body | {"patience": 5}, strict=True).generation().options["patience"]
        seen["fields"].append([given, error.status, error.param])
print(json.dumps(seen))
"""


def test_one_new_field_is_a_flag_a_keyword_a_check_and_a_field_of_each_protocol(request):
    output = subprocess.check_output([sys.executable, "-c", WITH_A_NEW_OPTION], cwd=request.config.rootpath)
    assert json.loads(output) == {
        "keyword": 3,
        "check": "patience is 10. Give a whole number from 1 to 9.",
        "set": True,
        "flags": [4, 4],
        "fields": [[5, 400, "wait"]] * 4,
    }


def test_each_reader_gets_its_own_name_for_an_option():
    def names():
        return named("max_tokens"), named("draft", "ngram"), named("devices", 1)

    with naming_flags():
        assert names() == ("--max-tokens", "--draft ngram", "--devices 1")
        with naming_fields({"max_tokens": "max_output_tokens"}):  # Only who starts a server can change the others.
            assert names() == ("max_output_tokens", "--draft ngram", "--devices 1")
    assert names() == ("max_tokens", 'draft="ngram"', "devices=1")


def test_a_command_names_the_flag_and_python_the_keyword(command):
    assert command("generate", "Hi", "--top-k", -2).err.startswith("jaxspec: --top-k is -2.")
    with pytest.raises(jaxspec.InputError, match=r"^top_k is -2\."):
        Request(top_k=-2)


def test_the_server_names_the_clients_field():
    backend = Backend(mock.Mock(settings={"model": "any"}), {}, None)
    generation = Generation(["Hi"], {"max_tokens": 0, "raw": True}, {"max_tokens": "max_output_tokens"}, 1, False)
    with naming_flags(), pytest.raises(ApiError, match=r"^max_output_tokens is 0\."):
        backend.prepare(generation)


def test_the_users_text_stays_as_it_is():
    with pytest.raises(jaxspec.InputError, match=r"^kv_type is 'a --kv-type f16'\."):
        jaxspec.load(kv_type="a --kv-type f16")
