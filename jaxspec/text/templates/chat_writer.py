"""Writes a chat as a prompt, so that each message's text reaches it or the chat is refused.

Templates drop in silence what they do not expect. So a chat is first rendered with a tag on each of its texts. If a
tag goes missing, or the template fails, the chat gets the fewest repairs with which all tags come through. Only
then is it rendered as it is, since a tag changes what a template trims and compares.
"""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

from jaxspec.errors import INVALID_VALUE, InputError, notices
from jaxspec.text.calls.json_calls import GENERIC
from jaxspec.text.messages import Message, bad_prompt
from jaxspec.text.templates import gemma_templates
from jaxspec.text.templates.chat_template import TAG, ChatRefused, Tags, render_chat
from jaxspec.text.templates.control_guard import ControlGuard
from jaxspec.text.templates.formats import ChatFormat, reasoning_variables, template_levels
from jaxspec.text.templates.history import for_format, standard_history
from jaxspec.text.templates.repairs import REPAIRS, WITHOUT_TOOLS, Chat, Repair
from jaxspec.text.templates.tool_schemas import Tools, shows_whole_schemas, with_plain_schemas

_NO_TEMPLATE = "{{ messages | map(attribute='content') | join('\n\n') }}"
_PLACEHOLDER = f"{TAG}end"
_SHIELD = f"{TAG}shield"  # hides a word from the template, and is then removed
_READS_ONLY_PARTS = "{% if message['content'][0]['type'] == 'image' %}"  # SmolVLM's template leaves out plain text
_PATH_WITH_SWITCH = re.compile(r"/(?=(?:no_)?think[\w/])")  # SmolLM3's template cuts /think out of /home/thinkpad


class ChatWriter:
    def __init__(
        self, source: str, format: ChatFormat, model_name: str, named_tokens: dict[str, str], guard: ControlGuard
    ) -> None:
        self._source, self._format, self._model_name = source or _NO_TEMPLATE, format, model_name
        self._named_tokens, self._guard, self._mark = named_tokens, guard, guard.mark
        self._given_notices: set[str] = set()

    def write(
        self,
        messages: list[Message],
        tools: Tools | None,
        reasoning: str | None,
        variables: dict[str, Any],
        continues: bool | None,
    ) -> tuple[str, ChatFormat]:
        """The prompt's text, and the format of the output that follows it."""
        messages = standard_history(messages, knows_developer=bool(re.search("['\"]developer['\"]", self._source)))
        continues = _is_continued(messages[-1], variables, continues)
        variables = {"documents": None, "add_generation_prompt": True} | self._reasoning(reasoning) | variables
        if tools and not self._shows_whole_schemas:
            tools = with_plain_schemas(tools, self._prompt_of_tools)
        if not continues:
            return self._write(messages, tools, variables), self._format

        *earlier, last = messages
        opener, closer = self._format.reasoning_ends
        text = last["content"]
        if opener and not text.strip() and "reasoning_content" in last:
            text = f"{opener}\n{last['reasoning_content']}"
        if not text.strip():
            return self._write(earlier, tools, variables | {"add_generation_prompt": True}), self._format
        if opener and text.lstrip().startswith(opener):  # templates would close this reasoning, or drop it
            prompt = self._write(earlier, tools, variables | {"add_generation_prompt": True})
            thought, closed, answer = text.lstrip().removeprefix(opener).partition(closer)
            is_open = prompt.rstrip().endswith(opener)
            prompt += self._mark(thought.removeprefix("\n")) if is_open else opener + self._mark(thought)
            format = dataclasses.replace(self._format, continues_reasoning=not closed, continued_answer=answer.lstrip())
            return prompt + closed + self._mark(answer), format
        variables["add_generation_prompt"] = False
        whole = self._write([*earlier, last | {"content": _PLACEHOLDER}], tools, variables)
        prompt = whole.partition(_PLACEHOLDER)[0]
        return prompt + self._mark(text), dataclasses.replace(self._format, continued_answer=text)

    def _write(self, messages: list[Message], tools: Tools | None, variables: dict[str, Any]) -> str:
        messages, tools, variables = self._mark([messages, tools, variables])
        messages = list(map(self._shielded, messages))
        tags = Tags()
        repairs = self._repairs_for(self._chat(*_tagged(messages, tools, tags)), variables, tags)
        return self._render(_repaired(self._chat(messages, tools), repairs), variables).replace(_SHIELD, "")

    def _prompt_of_tools(self, tools: Tools) -> str:
        try:
            return self._write([{"role": "user", "content": "Hi"}], tools, {"add_generation_prompt": True})
        except InputError:  # the template may need the caller's variables or messages
            return str(tools)

    @functools.cached_property
    def _shows_whole_schemas(self) -> bool:
        return shows_whole_schemas(self._prompt_of_tools)

    def _shielded(self, message: Message) -> Message:
        """Hides the text that a template would take for a mark of its own, and cut out."""
        text, (opener, closer) = message["content"], self._format.reasoning_ends
        if message["role"] == "system" and "/no_think" in self._source:
            text = _PATH_WITH_SWITCH.sub(f"/{_SHIELD}", text)
        if message["role"] == "assistant" and closer:
            start = text.find(closer) + 1 if text.lstrip().startswith(opener) else 0
            text = text[:start] + text[start:].replace(closer, closer[0] + _SHIELD + closer[1:])
        return message | {"content": self._guard.mark_ending(text)}

    def _chat(self, messages: list[Message], tools: Tools | None) -> Chat:
        chat = Chat(for_format(messages, self._format), tools, self._format.calls or GENERIC)
        return _repaired(chat, WITHOUT_TOOLS) if self._format.describes_tools else chat

    def _repairs_for(self, tagged: Chat, variables: dict[str, Any], tags: Tags) -> list[Repair]:
        """Adds repairs until the chat comes through, and then takes back each that it can do without."""
        fault, chat, repairs = self._fault(tagged, variables, tags), tagged, []
        for repair in REPAIRS:
            if fault and (repaired := repair(chat)) != chat:
                chat, fault = repaired, self._fault(repaired, variables, tags)
                repairs.append(repair)
        if fault:
            raise fault
        for index in reversed(range(len(repairs) - 1)):
            fewer = repairs[:index] + repairs[index + 1 :]
            if not self._fault(_repaired(tagged, fewer), variables, tags):
                repairs = fewer
        return repairs

    def _fault(self, tagged: Chat, variables: dict[str, Any], tags: Tags) -> InputError | None:
        try:
            lost = tags.lost_in(self._render(tagged, variables))
        except ChatRefused as error:
            return error
        if not lost:
            return None
        return bad_prompt(
            f"The chat template of {self._model_name} would leave {lost[0]} out of the prompt. "
            "Remove it, or load the model with another chat template."
        )

    def _render(self, chat: Chat, variables: dict[str, Any]) -> str:
        # Some copies of SmolLM3's template know tools only by this name.
        tools = {"tools": chat.tools} | ({"xml_tools": chat.tools} if chat.tools else {})
        given = self._named_tokens | variables | tools | {"messages": chat.messages}
        if _READS_ONLY_PARTS in self._source:
            given["messages"] = [
                each | {"content": [{"type": "text", "text": each["content"]}]} for each in chat.messages
            ]
        if self._format.name != "gemma4":
            return render_chat(self._source, self._model_name, given)
        given["messages"] = gemma_templates.with_results_beside_calls(chat.messages, self._source)
        given["tools"] = gemma_templates.with_every_parameter(chat.tools, self._source, _SHIELD)
        prompt = render_chat(self._source, self._model_name, given)
        return gemma_templates.with_whole_turns(prompt, starts_reply=bool(variables["add_generation_prompt"]))

    def _reasoning(self, level: str | None) -> dict[str, Any]:
        if not level:
            return {}
        variables, shortfall = reasoning_variables(level, self._format, self._levels)
        if shortfall and level not in self._given_notices:  # once, and not at every turn of a chat
            self._given_notices.add(level)
            notices.warning("Reasoning %s: the chat template of %s %s.", level, self._model_name, shortfall)
        return variables

    @functools.cached_property
    def _levels(self) -> list[str]:
        def prompt_at(level: str) -> str | None:
            switch = {self._format.switch: True} if self._format.switch else {}
            variables = {"add_generation_prompt": True, "reasoning_effort": level} | switch
            try:
                return self._render(Chat([{"role": "user", "content": "Hi"}], None, GENERIC), variables)
            except ChatRefused:
                return None

        return template_levels(self._source, prompt_at)


def _is_continued(last: Message, variables: dict[str, Any], asked: bool | None) -> bool:
    """Unless the caller says otherwise, a last message of the assistant's is continued."""
    asked = variables.get("continue_final_message") if asked is None else asked
    is_open = last["role"] == "assistant" and "tool_calls" not in last
    if asked is None:
        return is_open and "add_generation_prompt" not in variables
    if asked and (not is_open or variables.get("add_generation_prompt")):
        raise InputError(
            "continue_final_message needs a last message of the assistant's with no tool calls, and "
            "add_generation_prompt false or left out. Change those, or leave it out.",
            "continue_final_message",
            INVALID_VALUE,
        )
    return bool(asked)


def _repaired(chat: Chat, repairs: Sequence[Repair]) -> Chat:
    for repair in repairs:
        chat = repair(chat)
    return chat


def _tagged(messages: list[Message], tools: Tools | None, tags: Tags) -> tuple[list[Message], Tools | None]:
    """Copies with a tag on each text, call and tool."""

    def tagged_call(call: dict[str, Any], number: int) -> dict[str, Any]:
        arguments = call["function"]["arguments"] | {TAG: tags.new(f"a tool call in message {number}")}
        return call | {"function": call["function"] | {"arguments": arguments}}

    def tagged_tool(tool: dict[str, Any]) -> dict[str, Any]:
        if isinstance(tool.get("function"), dict):
            return tool | {"function": tagged_tool(tool["function"])}
        name = tool.get("name")
        return tool | {"name": name + tags.new(f"the tool {name:.128}")} if isinstance(name, str) else tool

    copies = [dict(message) for message in messages]
    for number, message in enumerate(copies, 1):
        if message["content"].strip():
            message["content"] += tags.new(f"message {number}")
        if "tool_calls" in message:
            message["tool_calls"] = [tagged_call(call, number) for call in message["tool_calls"]]
    return copies, tools and list(map(tagged_tool, tools))
