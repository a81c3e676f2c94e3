"""Serve models through OpenAI's and Anthropic's APIs."""

import argparse
import ipaddress
import os
import subprocess
import sys

from jaxspec.cli import flags, require_extra, run_as
from jaxspec.cli.recording_flags import add_recording_arguments, chosen_recording
from jaxspec.errors import InputError
from jaxspec.serving.config import ServerOptions, served_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser, ServerOptions, stop="queue")
    parser.add_argument(
        "--parallel", "-np", type=int, metavar="N", help="answers at once (default: 8 on the native kernels, else 4)"
    )
    flags.add_flags(parser, ServerOptions, "queue")
    parser.set_defaults(api_key=os.environ.get("JAXSPEC_API_KEY") or None)
    flags.add_system_arguments(parser, "a system message for chats that have none")
    flags.add_template_arguments(parser, "where a request states none (default: the model's)")
    flags.add_model_arguments(parser, positional=True)
    flags.add_sampling_arguments(parser)
    add_recording_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    options, defaults = flags.checked(ServerOptions, arguments), vars(flags.request_of(arguments))
    loading, drafts = flags.model_options(arguments), flags.named_drafts(arguments)
    recording = chosen_recording(arguments)
    require_extra("serve", "fastapi", "uvicorn", "prometheus_client", "aiohttp", "markdown_it", "pygments")
    if options.offline:
        os.environ["HF_HUB_OFFLINE"] = "1"
    sources = _sources(arguments, options)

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
        if sources:
            from jaxspec.serving.http_server import has_strangers
            from jaxspec.serving.several.router import serve_several
            from jaxspec.serving.several.worker import Orders

            _fetch_missing(list(sources.values()), drafts)
            strangers = has_strangers(listener.getsockname()[0], options)
            return serve_several(listener, sources, Orders(drafts, loading, defaults, recording, options, strangers))
        engine = load(arguments.model, drafts or "auto", **loading)
        from jaxspec.serving.server import serve

        with recording(engine):
            serve(listener, engine, defaults, options)


def _sources(arguments: argparse.Namespace, options: ServerOptions) -> dict[str, str]:
    """By name, the models that get a process each. There are none if this process is to hold the only one."""
    if not (arguments.earlier_models or options.models_dir or options.sleep_idle_seconds):
        return {}
    from jaxspec.checkpoints.local_models import models_in

    given = [*arguments.earlier_models, arguments.model] if arguments.is_model_named or not options.models_dir else []
    found = models_in(options.models_dir) if options.models_dir else []
    sources: dict[str, str] = {}
    for source in given + found:
        other = sources.setdefault(name := served_name(source), source)
        if os.path.realpath(os.path.expanduser(other)) != os.path.realpath(os.path.expanduser(source)):
            raise InputError(f"Both {other} and {source} would be served as {name}. Rename one, or leave it out.")
    if not sources:
        raise InputError(f"{options.models_dir} holds no model. Put GGUF files or models' folders directly in it.")
    if arguments.coordinator:
        raise InputError("Several hosts serve one model, which never sleeps. Give one --model, or no --coordinator.")
    for name in ("alias", "lora", "mmproj", "record") if len(sources) > 1 else ():
        if getattr(arguments, name):
            raise InputError(f"--{name} is for one model, and there are {len(sources)}. Leave it out.")
    return {options.alias or name: source for name, source in sources.items()}


def _fetch_missing(sources: list[str], drafts: list[str]) -> None:
    """Now, since a request never starts a download. Another process does it, so that this one stays small."""
    from jaxspec.checkpoints.sources import is_cached

    are_here = all(is_cached(draft) for draft in drafts if draft not in ("auto", "none", "ngram", "mtp"))
    for source in (source for source in sources if not (are_here and is_cached(source))):
        command = [sys.executable, "-P", "-m", "jaxspec.pull", *(f"--draft={each}" for each in drafts or ["auto"])]
        if subprocess.run([*command, "--", source], stdout=sys.stderr, check=False).returncode:
            raise InputError(f"{source} cannot be served. Correct it, or leave it out.")


if __name__ == "__main__":
    run_as("serve")
