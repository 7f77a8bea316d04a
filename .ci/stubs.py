"""Writes the native module's type stubs from the installed build. With --check, compares them."""

import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pybind11_stubgen

ROOT = Path(__file__).parents[1]
STUBS = ROOT / "python" / "fewbits" / "_native"

# What python/fewbits/_layout adds to the native classes at import.
ADDED = {
    "dtype": ["@property", "def bits(self) -> int: ..."],
    "layout": [
        "def __call__(self, stride: typing.Any) -> typing.Any: ...",
        "def packed(self, extent: typing.Any) -> typing.Any: ...",
    ],
}

# Where the generator is wrong, or older than mypy's rules.
CORRECTIONS = [
    (r"(?m)^    (\w+): typing\.ClassVar\[\w+\].*$", r"    \1 = ..."),
    (
        r'(?s)@staticmethod\s+def __int__\(\*args, \*\*kwargs\):\s+""".*?"""',
        "def __int__(self) -> int: ...",
    ),
    (r"    @classmethod\s+def __new__\(cls, value\):\s+\.\.\.\n", ""),
    (r"numpy\.dtype\[typing\.Any\]", "dtype"),
    (r"import numpy\n", ""),
    (r"import typing\n", "import typing\nimport fewbits._native\n"),
    (r"image: str", "image: bytes"),
]


def generate(folder: str) -> Path:
    # The module alone: importing the package would rename its classes to their public paths.
    spec = importlib.util.find_spec("fewbits")
    assert spec is not None, "install fewbits first"
    sys.modules["fewbits"] = importlib.util.module_from_spec(spec)
    pybind11_stubgen.main(["fewbits._native", "--ignore-all-errors", "-o", folder])
    made = Path(folder, "fewbits", "_native")
    for path in made.rglob("*.pyi"):
        text = path.read_text()
        for pattern, replacement in CORRECTIONS:
            text = re.sub(pattern, replacement, text)
        for name, lines in ADDED.items():
            members = "".join(f"\n    {line}" for line in lines)
            text = re.sub(rf"(?s)(class {name}\(.*?-> int: \.\.\.)", rf"\1{members}", text, count=1)
        path.write_text(text)
    subprocess.run(["ruff", "format", "-qn", "--config", ROOT / "pyproject.toml", made], check=True)
    return made


with tempfile.TemporaryDirectory() as temporary:
    fresh = generate(temporary)
    if sys.argv[1:] == ["--check"]:
        sys.exit(subprocess.run(["diff", "-r", STUBS, fresh], check=False).returncode)
    shutil.rmtree(STUBS, ignore_errors=True)
    shutil.copytree(fresh, STUBS)
