"""Writes the C++ statements that fill in a product's problems and launch its kernels.

They do what cpp/bindings/gemm_call.cpp does, with the helpers of cpp/export/launcher.h.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

from ..._ops import CONSTANT, Axis, Matrix, Operand, Problem, Role
from ..._quant import round_up
from .._gpu.family import Kernels
from .._gpu.pieces import Step
from .._gpu.sizes import text_of
from .._gpu.source import Launch, TensorMap
from .buffers import bytes_of, matrices_of, numbers_of, suffix_of

Show = Callable[[int], str]
_GROUP_BYTES = 16


def scratch_offsets(kernels: Kernels) -> list[int]:
    """Returns where each copy, the list of groups and the sums start, and where they all end."""
    problem = kernels.problem
    groups = _GROUP_BYTES * (problem.parts + 1) * problem.grouped
    parts = [*(each.bytes for each in kernels.stagings), groups, kernels.workspace_bytes]
    return [0, *itertools.accumulate(round_up(each, 256) for each in parts)]


def launches_text(given: Problem, kernels: Kernels, show: Show = text_of) -> str:
    """`given` has the caller's operands, and `show` writes each number."""
    return "\n".join(_Writer(given, kernels, show).statements())


class _Writer:
    def __init__(self, given: Problem, kernels: Kernels, show: Show) -> None:
        self._given, self._kernels, self._show = given, kernels, show
        *self._copies, self._groups, self._sums, self._end = scratch_offsets(kernels)
        roles = [each.role.name.lower() for each in kernels.stagings]
        # A staged operand's values are read from its copy.
        self._staged = {name: f"copy_of_{name}" for name in roles}

    def statements(self) -> Iterator[str]:
        kernels = self._kernels
        yield f"// The workspace has {self._show(self._end)} bytes."
        for staging, offset in zip(kernels.stagings, self._copies, strict=True):
            name = staging.role.name.lower()
            yield f"uint8_t* {self._staged[name]} = bytes(workspace) + {self._show(offset)};"
            yield from self._staging(f"staging_{name}", name, staging.problem)
        yield from self._product(kernels.problem)
        for step in kernels.steps:
            yield from self._step(step)

    def _listed(self, numbers: Iterable[int]) -> str:
        return ", ".join(map(self._show, numbers))

    def _start(self, variable: str, problem: Problem) -> Iterator[str]:
        extents = self._listed((*problem[:3], *problem.batch_shape))
        yield f"Problem {variable} = problem_of({extents});"

    def _staging(self, variable: str, name: str, problem: Problem) -> Iterator[str]:
        yield from self._start(variable, problem)
        yield from self._operand(f"{variable}.a", name, problem.a, getattr(self._given, name), {})
        yield f"{variable}.b.values = {self._matrix(name, problem.b.values)};"
        yield f"{variable}.d.values = {self._matrix(self._staged[name], problem.d.values)};"
        yield from [f"{variable}.group_ends = offsets;"] * problem.grouped
        yield ""

    def _product(self, problem: Problem) -> Iterator[str]:
        given = self._given
        yield from self._start("problem", problem)
        for name in ("a", "b", "c"):
            if operand := getattr(problem, name):
                own = getattr(given, name)
                yield from self._operand(f"problem.{name}", name, operand, own, self._staged)
        yield from self._result("problem.d", "d", problem.d)
        if problem.bias:
            yield f"problem.bias = {self._matrix('bias', problem.bias)};"
        if gather := problem.gather:
            yield f"gather(problem.gather, {self._listed(gather[1:3])});"
            for index, axis in enumerate(gather.axes):
                yield f"problem.gather.axes[{index}] = gather_axis({self._listed(axis)});"
        if problem.grouped:
            yield "problem.group_ends = offsets;"
            offset = self._show(self._groups)
            yield f"problem.groups = reinterpret_cast<Group*>(bytes(workspace) + {offset});"
        yield from ["problem.depth_ends = offsets;"] * problem.grouped_along_k
        yield from ["problem.is_complex = true;"] * problem.is_complex
        if sums := problem.accumulator:
            yield f"problem.accumulator = {{nullptr, {sums.chunk}, {sums.digits}}};"
        for number in numbers_of(problem):
            if field := _FIELDS.get((number.name, "*" in number.type)):
                yield f"problem.{field};"
        yield from self._extras(problem)

    def _extras(self, problem: Problem) -> Iterator[str]:
        products = 1 + len(problem.siblings)
        counts = len(problem.inputs), len(problem.more_results), products * (products > 1)
        yield f"Extras<{self._listed(counts)}> extras;"
        for index, operand in enumerate(problem.inputs):
            path, name = f"extras.input({index})", f"input{index + 1}"
            if operand is None:
                yield f"{path}.number = {name};"
            else:
                yield from self._operand(path, name, operand, operand, {})
        for index, result in enumerate(problem.more_results):
            yield from self._result(f"extras.result({index})", f"d{index + 2}", result)
        for index, each in enumerate((problem, *problem.siblings) if problem.siblings else ()):
            suffix = suffix_of(index)
            if index:
                yield f"Problem sibling{suffix} = problem;"
                yield f"sibling{suffix}.n = {self._show(each.n)};"
                yield from self._operand(f"sibling{suffix}.b", f"b{suffix}", each.b, each.b, {})
                yield from [f"sibling{suffix}.bias.data = bytes(bias{suffix});"] * bool(each.bias)
            if index and not problem.combines:
                yield from self._result(f"sibling{suffix}.d", f"d{suffix}", each.d)
            variable = f"sibling{suffix}" if index else "problem"
            yield f"extras.sibling({index}) = as_sibling({variable});"

    def _result(self, path: str, name: str, result: Operand) -> Iterator[str]:
        yield from self._operand(path, name, result, result, {})
        if result.has_global_scale and result.scales:
            yield f"{path}.padding_bytes = -({self._show(bytes_of(result.scales, result))}) & 3;"

    def _operand(
        self, path: str, name: str, operand: Operand, given: Operand, copies: Mapping[str, str]
    ) -> Iterator[str]:
        for buffer, field, matrix in matrices_of(name, operand):
            yield f"{path}.{field} = {self._matrix(copies.get(buffer, buffer), matrix)};"
        if operand.has_global_scale and given.scales:
            size = self._show(bytes_of(given.scales, given))
            yield f"{path}.global_scale = float_after({name}_scales, {size});"

    def _matrix(self, pointer: str, matrix: Matrix) -> str:
        def text(axis: Axis) -> str:
            return "kConstant" if axis == CONSTANT else f"axis({self._listed(axis)})"

        *batch, row, column = matrix.axes
        axes = [row, column, *(batch if any(each != CONSTANT for each in batch) else ())]
        return f"matrix({pointer}, {', '.join(map(text, axes))})"

    def _step(self, step: Step) -> Iterator[str]:
        stagings = self._kernels.stagings
        if step.kernel < len(stagings):
            variable = f"staging_{stagings[step.kernel].role.name.lower()}"
            launch, extras = stagings[step.kernel].launch, "nullptr"
        else:
            variable, extras = "problem", "extras.data()"
            launch = self._kernels.launches[step.kernel - len(stagings)]
        yield ""
        yield f"// This kernel {launch.purpose.encode('ascii', 'replace').decode()}."
        yield f"{variable}.piece = piece_of({self._listed(step.piece)});"
        yield "{"
        yield f"  Launch launch({self._shape(launch)});"
        yield from (f"  launch.add_map({self._map(each)});" for each in launch.maps)
        pointers = f"bytes(workspace) + {self._show(self._sums)}, {extras}"
        products = 1 + len(self._given.siblings)
        arguments = f"kernel_{step.kernel}(), {variable}, {pointers}, {products}, stream"
        yield f"  if (const int error = launch.run({arguments})) return error;"
        yield "}"

    def _shape(self, launch: Launch) -> str:
        numbers = launch.blocks, launch.threads, launch.shared_bytes, launch.cluster
        return self._listed((*numbers, launch.programmatic_launch))

    def _map(self, described: TensorMap) -> str:
        name = described.role.name.lower()
        is_own = described.role == Role.B or not self._given.combines
        pointer = self._staged.get(name, name + suffix_of(described.sibling * is_own))
        walk = [number for axis in described.walk for number in axis]
        lists = (described.sizes, described.byte_strides, described.box, walk)
        numbers = self._listed((described.element_bytes, described.swizzle_bytes))
        return ", ".join([pointer, numbers, *(f"{{{self._listed(each)}}}" for each in lists)])


# The key is a number's name, and whether it is a pointer.
_FIELDS = {
    ("alpha", True): "stored_alpha = alpha",
    ("alpha", False): "given_alpha.real = alpha",
    ("alpha_imaginary", False): "given_alpha.imaginary = alpha_imaginary",
    ("beta", False): "beta.real = beta",
    ("beta_imaginary", False): "beta.imaginary = beta_imaginary",
    ("out_global_scale", False): "given_global = {true, out_global_scale}",
    ("seed", True): "accumulator.seed = seed",
}
