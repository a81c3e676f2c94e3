"""Serve a model through OpenAI's and Anthropic's APIs."""

import argparse
import ipaddress
import os

from jaxspec.cli import flags, require_extra, run_as
from jaxspec.cli.recording_flags import add_recording_arguments, chosen_recording
from jaxspec.errors import InputError
from jaxspec.serving.config import ServerOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser, ServerOptions, stop="queue")
    parser.add_argument(
        "--parallel", "-np", type=int, metavar="N", help="answers at once (default: 8 on the native kernels, else 4)"
    )
    flags.add_flags(parser, ServerOptions, "queue")
    parser.set_defaults(api_key=os.environ.get("JAXSPEC_API_KEY") or None)
    flags.add_template_arguments(parser, "where a request states none (default: the model's)")
    flags.add_model_arguments(parser, positional=True)
    flags.add_sampling_arguments(parser)
    add_recording_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.coordinator and arguments.record:
        raise InputError("--record works on one host. Leave it out, or --coordinator.")
    options, defaults = flags.checked(ServerOptions, arguments), vars(flags.request_of(arguments))
    loading, drafts = flags.model_options(arguments), flags.named_drafts(arguments)
    recording = chosen_recording(arguments)
    require_extra("serve", "fastapi", "uvicorn", "prometheus_client")

    from jaxspec.engine.load import load
    from jaxspec.serving.listening import bind

    loading["parallel"] = arguments.parallel or "auto"
    if arguments.process_id:
        engine = load(arguments.model, drafts or "auto", **loading)
        from jaxspec.serving.hosts import follow

        return follow(engine, defaults)
    with bind(arguments.host, arguments.port) as listener:
        if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:  # Others' prompts are not ours to keep.
            loading["disk_cache"] = loading["disk_cache"] or "off"
        engine = load(arguments.model, drafts or "auto", **loading)
        from jaxspec.serving.server import serve

        with recording(engine):
            serve(listener, engine, defaults, options)


if __name__ == "__main__":
    run_as("serve")
