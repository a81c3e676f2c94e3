"""Finds what part of a request's schemas llguidance can enforce.

Compiling a schema can take minutes or overflow the stack, and a thread survives neither. So any but a small and plain
schema is first tried in a process of its own, which runs this module.
"""

import dataclasses
import functools
import json
import os
import re
import resource
import subprocess
import sys
import threading
from typing import Any

from jaxspec.errors import INVALID_VALUE, InputError
from jaxspec.text.calls.big_integers import big_keywords, without_big_integers
from jaxspec.text.grammars.constraint import Constraint
from jaxspec.text.schemas import DEFINITIONS, Schema, arguments_schema, for_grammar, map_subschemas, referenced

MAX_SECONDS = 2  # of the processor's time, with the start of the process
_MAX_WAIT_SECONDS = 30
_STACK_BYTES = 4 * 2**20  # half of what a thread usually has
_PLAIN_CHARACTERS = 2**13
# Grammars, costly keywords, and the numbers below -2^63, on which llguidance can recurse without end.
_RISK = re.compile(r'^"|"(\$ref|allOf|oneOf|pattern|patternProperties|multipleOf)"|-[0-9]{19}|-[0-9](\.[0-9]+)?e\+')
_ALWAYS_FINE = {"description", "title", "default", "x-guidance"}
# These hold other schemas, or make sense only with the keywords beside them.
_STRUCTURE = {"properties", *DEFINITIONS, "items", "prefixItems", "additionalProperties"}
_STRUCTURE |= {"anyOf", "oneOf", "allOf", "patternProperties"}


def enforceable(constraint: Constraint) -> Constraint:
    """The constraint with its schemas ready for a grammar. A tool that is not strict loses what cannot be enforced."""
    functions, schema = constraint.functions, constraint.schema
    if functions:
        entries = [
            [f"The schema of the tool {f['name']}", arguments_schema(f), bool(f.get("strict"))] for f in functions
        ]
        schemas = _result("tools", json.dumps(entries))
        functions = [function | {"parameters": each} for function, each in zip(functions, schemas, strict=True)]
    if schema is not None:
        [schema] = _result("json_schema", json.dumps([["The JSON schema", for_grammar(schema), True]]))
    return dataclasses.replace(constraint, functions=functions, schema=schema)


def require_quick(grammar: str, field: str) -> None:
    _result(field, json.dumps(grammar))


def cause_of(error: str) -> str:
    """The gist of one of llguidance's errors, which go on to quote the grammar and the parser's state."""
    cause = re.split(r"\n\s*\d+ \| |\n<state>", error)[0]
    return " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause).split())[:300]


def _result(field: str, task: str) -> Any:
    outcome = _outcome(task)
    if "error" in outcome:
        raise InputError(outcome["error"], field, INVALID_VALUE)
    return outcome["schemas"]


@functools.lru_cache(maxsize=32)  # an agent sends the same tools at every turn
def _outcome(task: str) -> dict[str, Any]:
    if len(task) <= _PLAIN_CHARACTERS and not _RISK.search(task.replace('\\"', '"')):
        return _perform(task)
    try:
        trial = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=task.encode(),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            timeout=_MAX_WAIT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:  # raised and not returned, so that it is not remembered
        raise InputError(f"The schemas were not compiled within {_MAX_WAIT_SECONDS} s. Try again.") from None
    if trial.returncode < 0:
        return {
            "error": f"The schemas or the grammar are too complex: compiling takes over {MAX_SECONDS} s, or nests too "
            "deeply. Use fewer optional properties, patterns and references."
        }
    if not trial.stdout:
        raise RuntimeError(f"The process that tries schemas failed: {trial.stderr.decode(errors='replace')[-500:]}")
    return json.loads(trial.stdout)


def _perform(task: str) -> dict[str, Any]:
    """A task is a grammar to compile, or a title, a schema and its strictness for each of some schemas."""
    import llguidance

    if isinstance(entries := json.loads(task), str):
        llguidance.LLMatcher.validate_grammar(entries)
        return {"schemas": []}
    try:
        return {"schemas": [_enforceable_part(*entry) for entry in entries]}
    except InputError as error:
        return {"error": str(error)}


def _enforceable_part(title: str, root: Schema, is_strict: bool) -> Schema:
    def cleaned(schema: Schema) -> Schema:
        kept, big = {}, big_keywords(schema)
        for keyword, value in schema.items():
            cause = "" if keyword in big else _keyword_problem(keyword, value, root)
            if cause and is_strict:
                is_answer = title == "The JSON schema"
                remedy = "Correct or remove it." if is_answer else "Correct or remove it, or make the tool not strict."
                raise InputError(f"{title} has the keyword {keyword:.80}, which cannot be enforced: {cause}. {remedy}")
            if not cause:
                kept[keyword] = value
        return map_subschemas(kept, cleaned)

    if not _problem(json.dumps(root)):
        return root
    if not (cause := _problem(json.dumps(result := cleaned(root)))):
        return result
    if is_strict:
        raise InputError(f"{title} cannot be enforced: {cause}. Simplify it.")
    # No one keyword is at fault, so each parameter that is keeps only its name.
    listed = result["properties"] if isinstance(result.get("properties"), dict) else {}
    shared = {key: result[key] for key in DEFINITIONS if key in result}
    sound = {
        key: each if isinstance(each, dict) and not _problem(json.dumps(each | shared)) else {}
        for key, each in listed.items()
    }
    if not _problem(json.dumps(result := result | {"properties": sound})):
        return result
    return for_grammar({"type": "object", "properties": {key: {} for key in listed}} if listed else {"type": "object"})


def _keyword_problem(keyword: str, value: Any, root: Schema) -> str:
    if keyword == "$ref":
        return "" if referenced(value, root) is not None else "it points to nothing within the schema"
    return "" if keyword in _ALWAYS_FINE | _STRUCTURE else _problem(json.dumps({keyword: value}))


@functools.lru_cache(maxsize=256)
def _problem(schema: str) -> str:
    matcher = byte_matcher(json.dumps(without_big_integers(json.loads(schema))))  # those get rules of their own
    matcher.compute_bitmask()
    return cause_of(matcher.get_error())


def byte_matcher(schema: str) -> Any:
    import llguidance

    return llguidance.LLMatcher(_byte_tokenizer(), f"start: %json {schema}", log_level=0)


@functools.cache
def _byte_tokenizer() -> Any:
    import llguidance

    return llguidance.LLTokenizer("byte")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_SECONDS, MAX_SECONDS))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=lambda: print(json.dumps(_perform(sys.stdin.read())))).start()
