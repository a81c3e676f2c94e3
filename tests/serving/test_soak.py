"""2,000 mixed requests from 32 clients, a fifth of which hang up."""

import collections
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.test_schemas import SCHEMA, TOOLS
from tests.serving.test_refusals import opened
from tests.support.checkpoints import CORPUS
from tests.support.heads import write_eagle3
from tests.support.servers import serving

KINDS = [
    *[{}, {"n": 2}, {"logprobs": True}, {"stop": "e", "top_k": 9}, {"temperature": -1}, {"max_draft_tokens": 1}],
    {"response_format": {"type": "json_object", "schema": SCHEMA}},
    {"tools": TOOLS[1:], "tool_choice": "required"},
]


def send(server, number):
    rng = random.Random(number)
    messages = [
        {"role": "system", "content": CORPUS[: rng.choice([0, 200, 400])]},
        {"role": "user", "content": str(number)},
    ]
    body = {"messages": messages, "max_tokens": rng.randint(1, 80), "stream": rng.random() < 0.5} | rng.choice(KINDS)
    connection = opened(server, body)
    try:
        if number % 5 == 0:
            time.sleep(rng.random() / 2)
            return "hung up"
        response = connection.getresponse()
        text = response.read().decode()
        assert response.status != 200 or (
            text.endswith("[DONE]\n\n") if body["stream"] else json.loads(text)["choices"]
        )
        assert (response.status == 400) == ("temperature" in body) and (response.status != 200 or '"error"' not in text)
        return response.status
    finally:
        connection.close()


@pytest.mark.oracle
def test_soak(tiny_model, tmp_path):
    write_eagle3(tmp_path, tiny_model, [0, 1, 2])
    flags = "--draft", "ngram", "--draft", tmp_path, "--threads", 1
    with (
        serving(tiny_model, *flags, env=os.environ | {"JAX_LOG_COMPILES": "1"}) as server,
        ThreadPoolExecutor(32) as pool,
    ):
        log, outcomes, resident = server.log, collections.Counter(), []
        for first in range(0, 2000, 500):
            outcomes.update(pool.map(lambda number: send(server, number), range(first, first + 500)))
            server.wait_for("jaxspec_slots_busy", 0)
            resident.append(server.metric("process_resident_memory_bytes") / 1e6)
        print(f"\n{dict(outcomes)}; resident MB after each 500: {resident}")
        assert outcomes.keys() <= {200, 400, 429, "hung up"} and outcomes[200] > 1200
        assert server.metric("jaxspec_queued") == 0 and resident[-1] < 1.02 * resident[0]
        assert "Compiling" in log and server.log == log
