"""The first token for a screenshot of 1,024 by 768, and for a second question about it. Each turn has a new one."""

import argparse
import base64
import contextlib
import functools
import io
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import PIL.Image
import psutil
from PIL import ImageDraw

from benchmarks import common
from benchmarks.common import IK, LLAMA_CPP, OURS, Row, Rows
from benchmarks.daily_use import in_turns, our_server
from benchmarks.local_server import LocalServer
from jaxspec.converting.conversion import convert
from jaxspec.converting.encoder import encoder_path

MODEL, PAIRS, TRANSFORMERS = "HuggingFaceTB/SmolVLM-256M-Instruct", 3, "transformers"


def screenshot(turn: int) -> PIL.Image.Image:
    image = PIL.Image.new("RGB", (1024, 768), "white")
    lines = Path(argparse.__file__).read_text().splitlines()[200 + 40 * turn :][:36]
    ImageDraw.Draw(image).multiline_text((16, 12), "\n".join(lines), "black", font_size=17)
    return image


def chat(turn: int) -> list[dict[str, Any]]:
    screenshot(turn).save(file := io.BytesIO(), "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What does this show?"}]
    return [{"role": "user", "content": parts}]


def from_server(server: LocalServer, turn: int) -> dict[str, float]:
    messages, sample = chat(turn), {}
    for key in ("s", "second_s"):
        start = time.perf_counter()
        reply = server.post("/v1/chat/completions", messages=messages, max_tokens=1, temperature=0)
        sample[key] = time.perf_counter() - start
        sample.setdefault("tokens", reply["usage"]["prompt_tokens"])
        messages += [{"role": "assistant", "content": "Code."}, {"role": "user", "content": "In which language?"}]
    return sample


def transformers_side() -> Any:
    """In bfloat16 where the processor multiplies that natively."""
    import torch
    import transformers

    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    processor = transformers.AutoProcessor.from_pretrained(MODEL, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)

    def answer(turn: int) -> dict[str, float]:
        text = "<|im_start|>User:<image>What does this show?<end_of_utterance>\nAssistant:"
        image, start = screenshot(turn), time.perf_counter()
        inputs = processor(text=text, images=[image], return_tensors="pt").to(dtype)
        model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return {"s": time.perf_counter() - start, "tokens": inputs["input_ids"].shape[1]}

    return answer


def peak_mb(server: LocalServer) -> float:
    return int(Path(f"/proc/{server.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def measure(arguments: argparse.Namespace, stored: Rows) -> Iterator[tuple[str, Row]]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model = convert(MODEL, Path(folder, "SmolVLM-256M-Q8_0.gguf"), "Q8_0")
        flags = [
            "-m",
            model,
            "--mmproj",
            encoder_path(model),
            "-c",
            8192,
            "-t",
            psutil.cpu_count(logical=False),
            "--jinja",
        ]
        servers = {OURS: stack.enter_context(our_server("-m", model))}
        for name, program in {LLAMA_CPP: "llama-server", IK: arguments.ik_server}.items():
            if program:
                servers[name] = stack.enter_context(LocalServer(list(map(str, [program, *flags]))))
                servers[name].start()
        servers[OURS].post("/v1/chat/completions", messages=[{"role": "user", "content": "Hello"}], max_tokens=8)
        before, sides = (
            peak_mb(servers[OURS]),
            {name: functools.partial(from_server, each) for name, each in servers.items()},
        )
        samples = in_turns(sides | {TRANSFORMERS: transformers_side()}, arguments.repeats or PAIRS)
        memory = {"growth_mb": peak_mb(servers[OURS]) - before, "encoder_mb": encoder_path(model).stat().st_size / 1e6}
        yield model.stem, {"samples": samples} | memory


def tables(rows: Rows) -> str:
    lines = []
    for row in rows.values():
        ours = [each["s"] for each in row["samples"][OURS]]
        for name, samples in row["samples"].items():
            times = [each["s"] for each in samples]
            second = (
                f"{statistics.median(each['second_s'] for each in samples):.2f}" if "second_s" in samples[0] else "-"
            )
            memory = [f"{row[key]:.0f}" if name == OURS else "-" for key in ("encoder_mb", "growth_mb")]
            gain = "-" if name == OURS else common.paired_cell(times, ours)
            lines.append(
                [name, len(times), samples[0]["tokens"], f"{statistics.median(times):.2f}", gain, second, *memory]
            )
    header = ["Engine", "Turns", "Prompt tokens", "First token, s", "Our speed-up", "Second question, s"]
    return common.markdown_table([*header, "Encoder, MB", "Peak grows by, MB"], lines)
