"""What is public stays: nothing in public_names.txt may go, or change so that a call breaks.

To record new names, arguments and flags, run `python tests/test_public_names.py`.
"""

import contextlib
import functools
import importlib
import inspect
import io
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import minidnn as nn
from minidnn.cli import main

SNAPSHOT = Path(__file__).with_name("public_names.txt")
# Not minidnn.backends, whose protocol is provisional.
MODULES = (
    "minidnn",
    "minidnn.cli",
    "minidnn.data",
    "minidnn.functional",
    "minidnn.interop.torch",
    "minidnn.math",
    "minidnn.plot",
    "minidnn.serialization",
)
COMMANDS = "minidnn COMMAND"
# A line of the snapshot, such as `minidnn.ReLU(*, name=None) extends Layer`.
LINE = re.compile(r"(?P<name>[\w.]+)(?:\((?P<arguments>.*)\))?(?: extends (?P<bases>.+))?")


def arguments_of(thing):
    """Such as `x, size=2, *, name=None`, or None for what is not ours to call."""
    if not (inspect.isfunction(thing) or inspect.isclass(thing) or inspect.ismethod(thing)):
        return None
    try:
        signature = inspect.signature(thing)
    except ValueError:  # A built-in base's constructor.
        return None
    bare = [
        item.replace(annotation=item.empty)
        for name, item in signature.parameters.items()
        if name != "unknown"  # It is there only to be refused.
    ]
    return str(inspect.Signature(bare))[1:-1]


def split(arguments):
    """Those that can be given by position, in order; and the others."""
    items = re.split(r", (?![^(]*\))", arguments) if arguments else []
    starred = [index for index, item in enumerate(items) if item.startswith("*")]
    end = starred[0] if starred else len(items)
    return items[:end], [item for item in items[end:] if item != "*"]


def keeps_calls(old, new):
    """Whether every call that `old` takes means the same to `new`."""
    (old_ordered, old_others), (ordered, others) = split(old), split(new)
    known = {*old_ordered, *old_others}

    def as_before(item):  # An argument may gain a default.
        name = item.partition("=")[0]
        return name if name in known else item

    ordered, others = list(map(as_before, ordered)), list(map(as_before, others))
    return (
        ordered[: len(old_ordered)] == old_ordered
        and known <= {*ordered, *others}
        and all("=" in item or item.startswith("*") for item in {*ordered, *others} - known)
    )


def is_ours(cls):
    return cls.__module__.startswith("minidnn")


def promised_bases(cls):
    """Those that users can name: exported ones, and Python's errors."""
    return [
        base
        for base in cls.__mro__[1:]
        if (is_ours(base) and base.__name__ in nn.__all__)
        or (base.__module__ == "builtins" and issubclass(base, Exception))
    ]


def line_for(name, thing):
    arguments = arguments_of(thing)
    bases = [base.__name__ for base in promised_bases(thing)] if inspect.isclass(thing) else []
    return (
        name
        + ("" if arguments is None else f"({arguments})")
        + (f" extends {', '.join(bases)}" if bases else "")
    )


def members_of(cls):
    """Its public methods and properties, less those that stand under a base."""
    members = (item for base in filter(is_ours, cls.__mro__) for item in vars(base).items())
    names = {name for name, member in members if hasattr(member, "__get__")}
    inherited = {name for base in promised_bases(cls) for name in dir(base)}
    return sorted(name for name in names - inherited if not name.startswith("_"))


def module_lines(module_name):
    module = importlib.import_module(module_name)
    for name in sorted(set(module.__all__)):
        thing = getattr(module, name)
        yield line_for(f"{module_name}.{name}", thing)
        for member in members_of(thing) if inspect.isclass(thing) else ():
            yield line_for(f"{module_name}.{name}.{member}", getattr(thing, member))


def help_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([*command, "--help"]) == 0
    return output.getvalue()


@functools.cache
def command_lines():
    def flags(*command):
        listed = re.findall(r"^  (--[\w-]+|[A-Z][\w.]*)", help_of(*command), re.M)
        return [" ".join(["minidnn", *command, flag]) for flag in listed]

    commands = re.findall(r"^    (\w+)", help_of(), re.M)
    return [*flags(), *(line for command in commands for line in flags(command))]


def still_holds(line):
    if line.startswith("minidnn "):
        return line in command_lines()
    old = LINE.fullmatch(line)
    owner, _, name = old["name"].rpartition(".")
    try:
        new = LINE.fullmatch(line_for(name, getattr(pkgutil.resolve_name(owner), name)))
    except AttributeError:
        return False
    return (
        (owner not in MODULES or name in importlib.import_module(owner).__all__)
        and set(re.findall(r"\w+", old["bases"] or "")) <= set((new["bases"] or "").split(", "))
        and (
            old["arguments"] is None
            or (new["arguments"] is not None and keeps_calls(old["arguments"], new["arguments"]))
        )
    )


def recorded():
    """The snapshot's lines by section. Each section extends heading and then its lines."""
    sections = (text.splitlines() for text in SNAPSHOT.read_text().split("# ")[1:])
    return {heading: list(filter(None, lines)) for heading, *lines in sections}


@pytest.mark.parametrize(
    "section",
    [
        pytest.param(name, marks=pytest.mark.ci if "torch" in name else ())
        for name in (*MODULES, COMMANDS)
    ],
)
def test_nothing_public_is_gone_or_changed(section):
    if section.endswith("torch"):
        pytest.importorskip("torch")
    lines = recorded()[section]
    assert lines
    assert [line for line in lines if not still_holds(line)] == []


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("x, y, size=(1, 2), *, name=None", True),
        ("x, y=0, size=(1, 2), *, name=None", True),
        ("x, y, size=(1, 2), more=1, *, seed=0, name=None, **options", True),
        ("x, y, size=(1, 2), name=None", True),
        ("y, x, size=(1, 2), *, name=None", False),
        ("x, labels, size=(1, 2), *, name=None", False),
        ("x, y, size=(1, 3), *, name=None", False),
        ("x, y, size, *, name=None", False),
        ("x, y, *, size=(1, 2), name=None", False),
        ("x, y, more=1, size=(1, 2), *, name=None", False),
        ("x, y, size=(1, 2)", False),
        ("x, y, size=(1, 2), *, name=None, seed", False),
    ],
)
def test_which_changes_of_arguments_pass(new, compatible):
    assert keeps_calls("x, y, size=(1, 2), *, name=None", new) == compatible


@pytest.mark.parametrize(
    "line",
    [
        "minidnn.Conv4D(filters)",
        "minidnn.network",
        "minidnn.Network.sing(self)",
        "minidnn.load(file)",
        "minidnn.BackendError extends ValueError",
        "minidnn train --faster",
    ],
)
def test_a_broken_promise_is_noticed(line):
    assert not still_holds(line)


@pytest.mark.parametrize("module_name", [name for name in MODULES if not name.endswith("torch")])
def test_every_public_name_has_a_docstring(module_name):
    module, bare = importlib.import_module(module_name), []
    for name in module.__all__:
        thing = getattr(module, name)
        members = members_of(thing) if inspect.isclass(thing) else ()
        if not thing.__doc__:  # help() shows no docstring that a class inherits.
            bare.append(name)
        bare += [f"{name}.{item}" for item in members if not inspect.getdoc(getattr(thing, item))]
    assert bare == []


def test_importing_needs_no_extra():
    code = """
import sys, minidnn
assert not {"PIL", "cupy", "matplotlib", "mpi4py", "onnx", "torch"} & set(sys.modules)
assert not hasattr(minidnn, "Conv4D") and "Conv2D" in dir(minidnn)
assert minidnn.errors.StateError and minidnn.backends.Backend
from minidnn import *
assert Conv2D is minidnn.layers.Conv2D and callable(gradient_check) and callable(load)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def record():
    broken = [line for lines in recorded().values() for line in lines if not still_holds(line)]
    if broken:
        sys.exit("\n".join(["These would break users' code:", *broken]))
    sections = {**{name: module_lines(name) for name in MODULES}, COMMANDS: command_lines()}
    texts = ("\n".join([f"# {heading}", *lines, ""]) for heading, lines in sections.items())
    SNAPSHOT.write_text("\n".join(texts))


if __name__ == "__main__":
    record()
