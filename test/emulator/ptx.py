"""Translates a kernel's PTX into the lists of numbers that run.cpp reads."""

import re

import numpy as np

_VARIABLE = re.compile(
    r"^\.(?:global|const) \.align \d+ \.\w(\d+) (\S+?)(?:\[(\d+)\])?(?: = \{?(.*?)\}?)?;", re.M
)
_STATEMENT = re.compile(r"\s*(?:([{}])|([$\w]+):(?!:)|([^;]+);)")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_SPECIALS = ("%tid.x", "%ntid.x", "%ctaid.x", "%nctaid.x", "%laneid", "%shared")


def aligned(data):
    """Returns a copy of some bytes, at an address that is a multiple of 256."""
    room = np.empty(len(data) + 256, np.uint8)
    array = room[-room.ctypes.data % 256 :][: len(data)]
    array[:] = np.frombuffer(data, np.uint8)
    return array


def _number(text):
    if text[:2] in ("0f", "0d", "0F", "0D"):
        return int(text[2:], 16)
    return int(text.rstrip("U"), 0) % 2**64


class Program:
    def __init__(self, ptx):
        # The only call that a kernel makes is that of a failed assertion.
        ptx = re.sub(r"\{ // callseq[^}]*__assertfail[^}]*\}", "trap;", ptx)
        ptx = re.sub(r"//.*", "", ptx)
        entry = re.search(r"\.entry \w+\((.*?)\).*?\{(.*)\}", ptx, re.S)
        self.parameters = re.findall(r"(\w+_param_\d+)", entry[1])
        self.variables = self._allocate(_VARIABLE.findall(ptx))
        self._aliases = dict.fromkeys(re.findall(r"\.extern \.shared .* (\S+)\[\]", ptx), "%shared")
        self.parameter_bytes = [
            int(size or 8) for size in re.findall(r"_param_\d+(?:\[(\d+)\])?", entry[1])
        ]
        self.static_shared_bytes = 0
        for name, size in re.findall(r"^\s*\.shared \.align \d+ \.b8 (\S+)\[(\d+)\]", ptx, re.M):
            self._aliases[name] = str(self.static_shared_bytes)
            self.static_shared_bytes += int(size) + -int(size) % 16
        self._local_bytes = 0
        self._registers = {}
        self._instructions = self._translate(entry[2])

    def text(self, arguments, row):
        """`arguments` are arrays of bytes, one for each parameter. `row` is that of the grid."""
        places = self.variables | dict(zip(self.parameters, arguments, strict=False))
        constants, specials = [], []
        for (scope, name), index in self._registers.items():
            if name in _SPECIALS:
                specials.append(f"{index} {name}")
            elif name == "%ctaid.y":
                constants.append(f"{index} {row}")
            elif name in places:
                constants.append(f"{index} {places[name].ctypes.data}")
            elif re.match(r"-?\d", name):
                constants.append(f"{index} {_number(name)}")
            else:
                assert scope is not None or re.fullmatch(r"%[a-z]+\d+|%SPL?|_", name), name
        lists = (f"{len(x)} {' '.join(x)}" for x in (constants, specials, self._instructions))
        return f"{len(self._registers)} {self._local_bytes} {' '.join(lists)}".encode()

    @staticmethod
    def _allocate(declarations):
        variables = {}
        for bits, name, count, values in declarations:
            words = [0] * int(count or 1)
            for index, value in enumerate(filter(None, values.split(", "))):
                # The entry is an address, or one byte of an address.
                pointer = re.fullmatch(r"(?:(0x\w+)\()?generic\((\S+?)\)(?:\+(\d+))?\)?", value)
                if pointer:
                    mask = int(pointer[1] or "0", 16) or 2**64 - 1
                    address = variables[pointer[2]].ctypes.data + int(pointer[3] or 0)
                    words[index] = (address & mask) // (mask & -mask)
                else:
                    words[index] = _number(value) % 2 ** int(bits)
            variables[name] = aligned(np.array(words, f"<u{int(bits) // 8}").tobytes())
        return variables

    def _translate(self, body):
        scopes, labels, statements = [{}], {}, []
        for found in _STATEMENT.finditer(body):
            brace, label, statement = found.groups()
            if brace:
                scopes = [*scopes, {}] if brace == "{" else scopes[:-1]
            elif label:
                scopes[-1][label] = found.start()
                labels[found.start()] = len(statements)
            elif statement.startswith(".reg") and len(scopes) > 1:
                names = re.sub(r"^\.reg\s*\.\w+", "", statement)
                scopes[-1].update(dict.fromkeys(re.findall(r"[%\w]+", names), found.start()))
            elif depot := re.match(r"\.local\s.*\s(\w+)\[(\d+)\]", statement):
                self._aliases[depot[1]], self._local_bytes = "0", int(depot[2])
            elif not statement.startswith("."):
                statements.append((scopes, statement))
        return [self._instruction(statement, scopes, labels) for scopes, statement in statements]

    def _instruction(self, statement, scopes, labels):
        def scope_of(name):
            return next((scope[name] for scope in reversed(scopes) if name in scope), None)

        def register(name):
            key = scope_of(name), self._aliases.get(name, name)
            return self._registers.setdefault(key, len(self._registers))

        negated, guard, name, rest = re.match(
            r"(?:@(!?)(\S+)\s+)?(\S+)(.*)", statement, re.S
        ).groups()
        head = f"{name} {register(guard) if guard else -1} {int(not negated)}"
        if name.startswith("bra"):
            return f"{head} {labels[scope_of(rest.strip())]} 0"
        operands = []
        for operand in _OPERAND.findall(rest):
            names = re.findall(r"[-%$\w.]+", operand)
            names += ["0"] * (operand[0] == "[" and len(names) == 1)
            operands.append(f"{len(names)} {' '.join(str(register(each)) for each in names)}")
        return f"{head} -1 {len(operands)} {' '.join(operands)}"
