"""From Metal to two kinds of C++: one for clang to type-check, and one to run.

Only declarations are rewritten, line for line. What Metal forbids and C++ allows raises SyntaxError, as a
failed build does in PyTorch.
"""

from __future__ import annotations

import re

_FORBIDDEN = re.compile(
    r"\b(?:double|long\s+long|goto|new|delete|virtual|try|throw|vertex|fragment|__\w+)\b"
    r"|(?<![\w\]])\[[&=]?\]\s*[({]"  # lambdas came with Metal 3.2
    r"|#\s*include.*"
    r"|^(?:static|const|constexpr)\b.*",  # a variable at program scope must be `constant`
    re.MULTILINE,
)
# A declaration is told from a product by its spacing: `T* name`.
_POINTER = re.compile(r"((?:\w+ +)*)[\w:]+(?:<[\w, ]+>)?[*&] +\w+")
_ATTRIBUTE = re.compile(r"\[\[.*?\]\]")
_KERNEL = re.compile(r"\bkernel void (\w+)\((.*?)\)\s*\{", re.DOTALL)
_PARAMETER = re.compile(r"(.+?)\s+\w+\s*\[\[(\w+)(?:\((\d+)\))?\]\]")
_POSITIONS = {
    "thread_position_in_grid": "in_grid",
    "thread_position_in_threadgroup": "in_threadgroup",
    "threadgroup_position_in_grid": "of_threadgroup",
    "thread_index_in_threadgroup": "index_in_threadgroup",
}
MAX_BUFFERS = 31


def _code(source: str) -> str:
    if not source.isascii():
        raise SyntaxError("PyTorch hands the source to Metal as ASCII, comments included")
    code = re.sub(r"//.*|#include <metal_stdlib>", "", source)
    if match := _FORBIDDEN.search(code):
        raise SyntaxError(f"{match[0]!r} is not allowed in Metal 3.1 with <metal_stdlib> alone")
    for match in _POINTER.finditer(code):
        if not {"device", "constant", "threadgroup", "thread"} & set(match[1].split()):
            raise SyntaxError(f"{match[0]!r} names no address space")
    return code


def _without_kernel_syntax(code: str) -> str:
    return re.sub(r"\bkernel void", "void", _ATTRIBUTE.sub("", code))


def _with_checked_pointers(code: str) -> str:
    code = re.sub(r"\b(?:device|threadgroup) +((?:const +)?\w+)\*", r"standin::Pointer<\1>", code)
    code = re.sub(
        r"\bthreadgroup +(\w+) +(\w+)\[(.+?)\];",
        r"standin::Pointer<\1> \2{standin::threadgroup_array(__LINE__, standin::Code<\1>::value, \3), 0};",
        code,
    )
    return re.sub(r"\bthread +", "", re.sub(r"\bconstant\b", "const", code))


def _argument(parameter: str, slots: set[int]) -> str:
    """The expression that a kernel's entry passes for one parameter."""
    if match := _PARAMETER.fullmatch(parameter.strip()):
        kind, attribute, slot = match.groups()
        if attribute in _POSITIONS:
            return f"standin::attribute<{kind}>(standin::position().{_POSITIONS[attribute]})"
        if attribute == "buffer" and int(slot) < MAX_BUFFERS and int(slot) not in slots:
            slots.add(int(slot))
            if pointer := re.fullmatch(r"device (?:const )?(\w+)\*", kind):
                return f"{{standin::bound({slot}, standin::Code<{pointer[1]}>::value), 0}}"
            if struct := re.fullmatch(r"constant (\w+)&", kind):
                return f"*(const {struct[1]}*)standin::constants({slot}, sizeof({struct[1]}))"
    raise SyntaxError(f"{parameter.strip()!r} is neither a position nor a buffer with a free slot below 31")


def for_type_check(source: str) -> str:
    """C++ with address spaces, in which only a static variable can have one."""
    code = re.sub(r"\bthreadgroup +\w+ +\w+\[", r"static \g<0>", _code(source))
    return _without_kernel_syntax(code)


def for_running(source: str) -> str:
    """Plain C++, with a function `enter_NAME()` that runs one thread of each kernel."""
    code, entries = _code(source), []
    for name, parameters in _KERNEL.findall(code):
        slots: set[int] = set()
        arguments = ", ".join(_argument(parameter, slots) for parameter in parameters.split(","))
        entries.append(f"EXPORTED void enter_{name}() {{ {name}({arguments}); }}")
    return "\n".join([_with_checked_pointers(_without_kernel_syntax(code)), *entries])
