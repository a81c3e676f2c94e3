"""An agent loop on OpenAI's own client. Start `jaxspec serve`, then run: python examples/agent_loop.py"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import openai

STOCK = {"apples": 12, "pears": 0, "plums": 31}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "count_stock",
            "description": "How many crates of a fruit are in the warehouse",
            "parameters": {
                "type": "object",
                "properties": {"fruit": {"type": "string", "enum": list(STOCK)}},
                "required": ["fruit"],
            },
        },
    }
]
MOST_CALLS = 3


def count_stock(fruit: str) -> dict[str, Any]:
    return {"fruit": fruit, "crates": STOCK.get(fruit)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8080/v1")
    parser.add_argument("--record", type=Path, help="write the requests here, for `jaxspec bench replay`")
    arguments = parser.parse_args()
    client = openai.OpenAI(base_url=arguments.url, api_key=os.environ.get("JAXSPEC_API_KEY", "none"))
    messages: list[Any] = [{"role": "user", "content": "How many crates of plums do we have?"}]
    recorded = []

    # A small model needs telling when to call and when to stop. A larger one does well with "auto" throughout.
    for choice in ["required", *["auto"] * (MOST_CALLS - 1), "none"]:
        request: Any = {"messages": messages, "tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
        request |= {"temperature": 0, "max_tokens": 200}
        recorded.append(json.dumps(request) + "\n")
        reply = client.chat.completions.create(model="any", **request)
        message = reply.choices[0].message
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls or ():
            result = count_stock(**json.loads(call.function.arguments))
            print(f"{call.function.name}({call.function.arguments}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
        if not message.tool_calls:
            print(message.content)
            break
    if arguments.record:
        arguments.record.write_text("".join(recorded))


if __name__ == "__main__":
    main()
