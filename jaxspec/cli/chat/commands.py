"""The chat's slash commands."""

import dataclasses
import os
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jaxspec.cli.chat.conversation import Conversation
from jaxspec.cli.chat.saved import load_chat, save_chat
from jaxspec.engine.options import Request, Sampling, bad_value, options_of
from jaxspec.errors import InputError, naming_fields
from jaxspec.text.images import data_url
from jaxspec.text.messages import require_unicode
from jaxspec.text.prompt_files import read_text

# One word after a slash. A path, a comment and a model's own switch such as /no_think are messages.
COMMAND = re.compile(r"(/(?:[A-Za-z]+|\?))(?:\s+(.*))?", re.DOTALL)
_ALIASES = {"/?": "/help", "/exit": "/bye", "/quit": "/bye"}
_KEYS = """\
Enter sends. For a new line, press Alt-Enter or end the line with \\. Or put the message between \"\"\" and \"\"\".
Pasted lines stay one message. Up recalls earlier ones, and Ctrl-R searches them.
Ctrl-C stops an answer. To send a message that looks like a command, put a space before it."""

_PRINTER_SWITCHES = {"stats": "shows_stats", "show_drafts": "shows_drafts"}
_OPTIONS = options_of(Sampling) | {"reasoning": options_of(Request)["reasoning"]}
SETTINGS = (*_OPTIONS, *_PRINTER_SWITCHES)
_SETTING_ALIASES = {"temp": "temperature", "num_predict": "max_tokens"}  # llama.cpp's and Ollama's.


class Command(NamedTuple):
    run: Callable[[Conversation, str], None]
    argument: str
    help: str


def run_command(chat: Conversation, name: str, argument: str) -> None:
    """/bye raises EOFError, as Ctrl-D does."""
    command = COMMANDS.get(_ALIASES.get(name.lower(), name.lower()))
    if command is None:
        raise InputError(
            f"{name} is not a command. Use one of: {', '.join(COMMANDS)}. To send it as it is, put a space before it."
        )
    if argument and not command.argument:
        raise InputError(f"{name} takes nothing after it. To send this line as it is, put a space before it.")
    if not argument and command.argument == "FILE":
        raise InputError(f"{name} needs a file. Write: {name} FILE")
    require_unicode(argument)
    with naming_fields({setting: setting for setting in SETTINGS}):
        command.run(chat, argument)


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _help(chat: Conversation, argument: str) -> None:
    for name, command in COMMANDS.items():
        _say(f"{name + ' ' + command.argument:<20}{command.help}")
    _say(f"\n{_KEYS}")


def _clear(chat: Conversation, argument: str) -> None:
    chat.start([])
    _say("The chat is empty again.")


def _system(chat: Conversation, text: str) -> None:
    if not text:
        _say(chat.request.system or "There is no system message of yours.")
        return
    _change(chat, "system", None if text.lower() == "default" else text)
    _say("The system message is set." if chat.request.system else "The system message is the model's own again.")


def _set(chat: Conversation, argument: str) -> None:
    if not argument:
        for name in SETTINGS:
            _say(_shown(chat, name))
        return
    # Ollama writes /set parameter NAME VALUE.
    name, value, *_ = *re.split(r"\s*=\s*|\s+", re.sub(r"^parameter\s+", "", argument), maxsplit=1), ""
    name = name.lower().lstrip("-").replace("-", "_")
    name = _SETTING_ALIASES.get(name, name)
    if name == "system":
        _system(chat, value)
        return
    if name not in SETTINGS:
        raise InputError(f"{name} is not a setting. Use one of: {', '.join(SETTINGS)}.")
    if value and name in _PRINTER_SWITCHES:
        setattr(chat.printer, _PRINTER_SWITCHES[name], _switch(name, value))
    elif value:
        _change(chat, name, _parsed(name, value))
    _say(_shown(chat, name))


def _change(chat: Conversation, name: str, value: Any) -> None:
    """A value that a question would be refused for is refused now."""
    request = dataclasses.replace(chat.request, **{name: value})
    chat.engine.prepare("Hello", request)
    chat.request = request


def _parsed(name: str, value: str) -> Any:
    option = _OPTIONS[name]
    if value.lower() == "default":
        return option.default
    if option.kind is bool:
        return _switch(name, value)
    if name in ("stop", "dry_sequence_breakers"):
        return [value]
    try:
        return value.lower() if option.choices else option.kind(value)
    except ValueError:
        kind = "a whole number" if option.kind is int else "a number"
        raise bad_value(name, value, f"Give {kind}, or default.") from None


def _switch(name: str, value: str) -> bool:
    if value.lower() not in ("on", "off", "true", "false"):
        raise InputError(f"{name} is {value!r}. Give on or off.")
    return value.lower() in ("on", "true")


def _shown(chat: Conversation, name: str) -> str:
    value = getattr(chat.printer, _PRINTER_SWITCHES[name]) if name in _PRINTER_SWITCHES else vars(chat.request)[name]
    if isinstance(value, bool):
        value = "on" if value else "off"
    return f"{name} = {'default' if value is None else value}"


def _path(argument: str) -> Path:
    """As typed, or quoted or escaped as a terminal writes a file that is dropped on it."""
    try:
        words = shlex.split(argument)
    except ValueError:
        words = []
    return Path(os.path.expanduser(words[0] if len(words) == 1 else argument))


def _read(chat: Conversation, argument: str) -> None:
    path = _path(argument)
    text = read_text(path).removesuffix("\n")
    chat.attachments.append(f"The file {path.name}:\n\n{text}")
    _say(f"{path} ({len(text):,} characters) will be sent with your next message.")


def _image(chat: Conversation, argument: str) -> None:
    url = data_url(path := _path(argument))
    chat.engine.prepare("Hello", Request(images=[url]))  # A model with no encoder says so now.
    chat.images.append(url)
    _say(f"{path} will be sent with your next message.")


def _save(chat: Conversation, argument: str) -> None:
    system = [{"role": "system", "content": chat.request.system}] if chat.request.system else []
    save_chat(path := _path(argument), system + chat.messages, chat.engine.settings["model"])
    _say(f"Saved {len(chat.messages)} messages to {path}.")


def _load(chat: Conversation, argument: str) -> None:
    messages = load_chat(path := _path(argument))
    has_system = bool(messages) and messages[0]["role"] == "system"
    with InputError.about(str(path)):
        _change(chat, "system", messages.pop(0)["content"] if has_system else None)
    chat.start(messages)
    _say(f"Loaded {len(messages)} messages from {path}.")


def _bye(chat: Conversation, argument: str) -> None:
    raise EOFError


COMMANDS = {
    "/help": Command(_help, "", "Show this list."),
    "/clear": Command(_clear, "", "Start a new chat, with the same system message and settings."),
    "/regen": Command(lambda chat, _: chat.answer_again(), "", "Answer the last question again."),
    "/system": Command(_system, "[TEXT]", "Show or set the system message. /system default removes it."),
    "/set": Command(_set, "[NAME VALUE]", "Show or change the settings, as in /set temperature 0.2 or /set stats off."),
    "/read": Command(_read, "FILE", "Send a text file with the next message."),
    "/image": Command(_image, "FILE", "Send an image with the next message."),
    "/save": Command(_save, "FILE", "Save the chat as JSON."),
    "/load": Command(_load, "FILE", "Replace the chat with a saved one."),
    "/bye": Command(_bye, "", "End the chat. So does Ctrl-D."),
}
