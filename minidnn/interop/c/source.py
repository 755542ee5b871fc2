"""Writes the .c file: the kernels, the constants, a function for each shape, and the entries."""

from __future__ import annotations

from minidnn.buffers import Buffer, Space, Storage
from minidnn.interop.c import arena, header, kernel_files
from minidnn.interop.c.calls import Call, Entry, Library
from minidnn.interop.c.literals import c_type, literal, numbers, quoted

NUMBERS_A_LINE = 8


def text(names: header.Names, library: Library) -> tuple[str, int]:
    """Also gives the bytes that the arena needs."""
    writer = _Writer(names, library)
    entries = [writer.entry(entry) for entry in library.entries]
    parts = [
        kernel_files.assembled(writer.used),
        *writer.constants,
        *(f"OUTLINED void {name}{rest}" for rest, name in writer.functions.items()),
        *entries,
    ]
    made = [*writer.constant_names.values(), *writer.functions.values()]
    code = kernel_files.enclosed("\n".join(parts), made, names.prefix)
    top = f'{header.MARK} See the header for its use.\n#include "{names.header_file}"\n'
    return f"{top}\n{code}", writer.arena_bytes


class _Writer:
    def __init__(self, names: header.Names, library: Library) -> None:
        self.names, self.library = names, library
        self.used: set[str] = set()  # Definitions in the kernel files.
        self.constants: list[str] = []
        self.functions: dict[str, str] = {}  # The name of each, by the text that follows it.
        self.arena_bytes = header.ARENA_ALIGNMENT  # C has no arrays of length 0.
        self.constant_names: dict[tuple[str, bytes], str] = {}

    def entry(self, entry: Entry) -> str:
        alignment = self.library.alignment
        plan = arena.plan(entry.calls, alignment)
        slack = max(alignment - header.ARENA_ALIGNMENT, 0) if plan.size else 0
        self.arena_bytes = max(self.arena_bytes, plan.size + slack)
        touched = {x.storage.name for call in entry.calls for x in call.buffers.values()}
        parameters = header.parameters(self.library)
        lines = [f"(void){name};" for feed, name in parameters.items() if feed not in touched]
        if plan.size:
            self.used.add("aligned_up")
            lines.append(f"unsigned char *memory = aligned_up(arena, {alignment});")
        else:
            lines.append("(void)arena;")
        for call in entry.calls:
            pointers = (self._pointer(*item, plan.offsets) for item in call.buffers.items())
            comment = f" // {quoted(call.layer)}" if call.layer else ""
            lines.append(f"{self._function(call)}({', '.join(pointers)});{comment}")
        return header.signature(self.names, self.library, entry) + _block(lines)

    def _pointer(self, role: str, buffer: Buffer, offsets: dict[Storage, int]) -> str:
        storage = buffer.storage
        if storage.space is Space.TEMPORARY:
            start = f"({c_type(buffer.dtype)} *)(void *)(memory + {offsets[storage]})"
        elif storage.space is Space.CONSTANT:
            start = self._constant(role, storage)
        else:
            start = header.parameters(self.library)[storage.name]
        return f"{start} + {buffer.offset}" if buffer.offset else start

    def _constant(self, role: str, storage: Storage) -> str:
        """Equal arrays are written once."""
        assert storage.data is not None
        key = c_type(storage.dtype), storage.data.tobytes()
        if key not in self.constant_names:
            name = self.constant_names[key] = f"{role}_{len(self.constants)}"
            texts, step = numbers(storage.data), NUMBERS_A_LINE
            rows = ",\n".join(", ".join(texts[at : at + step]) for at in range(0, len(texts), step))
            declaration = f"static const {key[0]} {name}[] ALIGNED({self.library.alignment})"
            self.constants.append(f"{declaration} = {{\n{rows}\n}};\n")
        return self.constant_names[key]

    def _function(self, call: Call) -> str:
        """The kernel with this call's shape."""
        struct, fields = kernel_files.shape_of(call.kernel)
        assert set(fields) == set(call.shape), (fields, call.shape)
        parameters = ", ".join(
            f"{'' if name in call.writes else 'const '}{c_type(buffer.dtype)} *{name}"
            for name, buffer in call.buffers.items()
        )
        arguments = [
            name if isinstance(value, Buffer) else value or "NULL"
            for name, value in {**call.reads, **call.writes}.items()
        ]
        self.used |= {call.kernel, *(x for x in call.reads.values() if isinstance(x, str))}
        lines = [
            f"static const {struct} shape = {{",
            *(f"    {literal(call.shape[field])}, // {field}" for field in fields),
            "};",
            f"{call.kernel}(&shape, {', '.join(arguments)});",
        ]
        name = f"{call.kernel}_shape{len(self.functions)}"
        return self.functions.setdefault(f"({parameters}){_block(lines)}", name)


def _block(lines: list[str]) -> str:
    return " {\n" + "".join(f"    {line}\n" for line in lines) + "}\n"
