"""Lists the tool's flags from its help, and its JSON fields from real runs."""

import functools
import json
import os
import re
import struct
import subprocess
from collections.abc import Iterator

from rustdoc_json import Json

OPTION = re.compile(r" +(?:(-\w), )?(--[\w-]+)( <[^>]+>)?(.*)")
# The fields whose values are names that a program may compare with.
NAMES = {"workload", "mode", "severity", "check"}

VETH = """
ip link add near0 type veth peer name far0
ip address add 198.18.0.1/24 dev near0
ip link set near0 up
ip link set far0 up
exec "$@"
"""
# Without capabilities, probe has a memlock limit to report, and errors.
POWERLESS = "prlimit --memlock=65536 setpriv --bounding-set=-all --inh-caps=-all"
RUNS = [
    ("", "probe"),
    ("", "probe -i near0 --bind"),
    (POWERLESS, "probe -i near0 --bind"),
    ("", "rxdrop -i near0 --filter all --duration 0.1 --mode generic"),
    ("", "l2fwd -i near0 --filter all --duration 0.1 --mode native"),
    ("", "txpush -i near0 --count 1"),
    ("", "replay -i near0 -"),
    ("", "top -i near0 --once --interval 0.01"),
    ("", "demo"),
    ("", "selftest"),
]
PCAP = struct.pack("<IHH8I", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1, 0, 0, 60, 60) + bytes(60)


@functools.cache
def program() -> str:
    # Built for a test, the tool shares its dependencies with scripts/test.
    command = "cargo build --quiet --locked --test tool --message-format=json-render-diagnostics"
    messages = map(json.loads, subprocess.check_output(command.split()).splitlines())
    return next(
        str(m["executable"])
        for m in messages
        if m.get("executable") and "bin" in m["target"]["kind"]
    )


def flags_of(*command: str) -> Iterator[str]:
    text = subprocess.check_output([program(), *command, "-h"], text=True)
    name = " ".join(["xskit", *command])
    # The usage line has whatever is required, so a new requirement changes it.
    usage = re.findall(r"Usage: (.*)", text)[0].replace(" [OPTIONS]", "")
    yield re.sub(r"<[^>]+>", "VALUE", re.sub(r" \[[^]]+\](\.\.\.)?", "", usage))
    # A long description starts on a line of its own.
    for line in re.sub(r"\n {10,}", " ", text).splitlines():
        if option := OPTION.fullmatch(line):
            short, long, value, rest = option.groups()
            subject = f"{name} {long}"
            yield f"{subject} takes {'a' if value else 'no'} value"
            if short:
                yield f"{subject} is also {short}"
        elif line.startswith(("  <", "  [")):
            subject, rest = f"{name} ARGUMENT", line
        else:
            continue
        for values in re.findall(r"\[possible values: ([^]]+)\]", rest):
            yield from (f"{subject} accepts {value}" for value in values.split(", "))
        # A default with spaces is prose, and so is "all".
        for default in set(re.findall(r"\[default: (\S+)\]", rest)) - {"all"}:
            yield f"{subject} defaults to {default}"
    for section in re.findall(r"Commands:\n(.*?)\n\n", text, re.DOTALL):
        for subcommand in set(re.findall(r"^  (\w\S*)", section, re.MULTILINE)) - {"help"}:
            yield from flags_of(*command, subcommand)


def flags() -> set[str]:
    return set(flags_of())


def fields_of(path: str, value: Json) -> Iterator[str]:
    """Which answers are null depends on the kernel, so features share the lines for their fields."""
    if value is None:
        return
    yield f"{path}: {type(value).__name__}"
    if isinstance(value, list):
        for element in value:
            yield from fields_of(f"{path}[]", element)
    elif isinstance(value, dict):
        for key, field in value.items():
            if path.endswith(".features"):
                yield f"{path} has {key}"
                key = "*"
            if key in NAMES and field is not None:
                yield f"{path}.{key} can be {field}"
            yield from fields_of(f"{path}.{key}", field)


def json_fields() -> set[str]:
    lines: set[str] = set()
    isolated = ["sudo", "--"] * (os.geteuid() != 0) + ["unshare", "--net", "sh", "-ec", VETH, "sh"]
    for wrapper, arguments in RUNS:
        command = [
            *isolated,
            "timeout",
            "120",
            *wrapper.split(),
            program(),
            *arguments.split(),
            "--json",
        ]
        run = subprocess.run(command, input=PCAP, capture_output=True)
        if run.returncode != 0:
            raise subprocess.CalledProcessError(
                run.returncode, arguments, stderr=run.stderr.decode()
            )
        for line in run.stdout.splitlines():
            lines.update(fields_of(arguments.split()[0], json.loads(line)))
    return lines
