"""`fewbits wgsl`, run through wgpu alone and as its heading says."""

import math
import re
import struct

import numpy as np
import pytest
import torch

import fewbits as fb
from fewbits import _cli
from reference import assert_same, sample

INPUT, OUTPUT, CODES, SCALES, ZERO_POINTS, GLOBAL_SCALE, RANGES, SUMS, TERMS = range(1, 10)


def printed(scheme, capsys):
    assert _cli.main(["wgsl", scheme]) == 0
    return capsys.readouterr().out


def documented_passes(source):
    """Each entry point with its bindings, what its count counts, and how much a workgroup takes."""
    heading = re.sub(r"\n// {5,}", " ", source)
    for name, bindings, advice in re.findall(r"//   (\w+) +Bindings ([\d, ]+)\.(.*)", heading):
        counted = re.search(r"count = ([^;]+); ceil\(count / (\d+)\)", advice) or (0, "one", 1)
        yield name, [int(n) for n in bindings.split(",")], counted[1], int(counted[2])


class Program:
    def __init__(self, device, source, x, sizes, block):
        self.device, self.module = device, device.create_shader_module(code=source)
        grid = [-(-size // side) for size, side in zip(sizes, block, strict=True)]
        self.shape = (sizes, block, x.shape[-1], grid)
        self.elements, self.blocks = x.numel(), math.prod(grid)
        self.runs, self.terms = -(-math.prod(block) // 64), 0
        self.buffers = {binding: self.zeros() for binding in range(1, 10)}
        device.queue.write_buffer(self.buffers[INPUT], 0, x.numpy())

    def zeros(self):
        return self.device.create_buffer(size=1 << 16, usage="STORAGE|COPY_SRC|COPY_DST")

    def run(self, name, bindings, counted, per_group):
        counts = {"elements": self.elements, "blocks": self.blocks, "one": 1}
        count = counts.get(counted, self.blocks * self.runs)
        sizes, block, row_length, grid = self.shape
        fields = (*sizes, count, *block, row_length, *grid, self.runs, self.terms)
        params = struct.pack("<13I12x", *fields)
        self.buffers[0] = self.device.create_buffer_with_data(data=params, usage="UNIFORM")
        stage = {"module": self.module, "entry_point": name}
        pipeline = self.device.create_compute_pipeline(layout="auto", compute=stage)
        entries = [{"binding": n, "resource": {"buffer": self.buffers[n]}} for n in bindings]
        group = self.device.create_bind_group(
            layout=pipeline.get_bind_group_layout(0), entries=entries
        )
        encoder = self.device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, group)
        compute.dispatch_workgroups(-(-count // per_group))
        compute.end()
        self.device.queue.submit([encoder.finish()])
        if SUMS in bindings:
            self.buffers[TERMS], self.buffers[SUMS] = self.buffers[SUMS], self.zeros()

    def take(self, binding, like):
        """The start of a buffer, in a tensor's shape and dtype."""
        data = np.array(self.device.queue.read_buffer(self.buffers[binding]))[: like.nbytes]
        return torch.from_numpy(data).view(like.dtype).view(like.shape)


@pytest.mark.parametrize(
    ("scheme", "sizes", "block"),
    [
        ("nvfp4", (6, 151, 1), (1, 16, 1)),
        ("uint3:axis0:zp:mse", (1, 6, 151), (1, 1, 151)),
        ("nf4:4x100", (1, 6, 151), (1, 4, 100)),
        ("e5m2", (1, 6, 151), (1, 6, 151)),
    ],
)
def test_the_printed_shader_gives_the_bytes_of_the_library(gpu, capsys, scheme, sizes, block):
    x, source = sample((6, 151)), printed(scheme, capsys)
    q, program = fb.quantize(x, scheme), Program(gpu.handle, source, x, sizes, block)
    for name, *advice in documented_passes(source):
        while name == "fold" and program.runs > 1:
            program.runs, program.terms = -(-program.runs // 64), program.runs
            program.run(name, *advice)
        if name != "fold":
            program.run(name, *advice)
        if name.endswith(("dequantize", "fake_quantize")):
            assert_same(program.take(OUTPUT, x), q.dequantize())
            program.buffers[OUTPUT] = program.zeros()
    assert name == "fake_quantize"
    parts = {CODES: q._codes, SCALES: q.scale, ZERO_POINTS: q._zero_points}
    for binding, part in (parts | {GLOBAL_SCALE: q.global_scale}).items():
        if part is not None:
            assert_same(program.take(binding, part), part)


@pytest.mark.parametrize(
    ("scheme", "advice"),
    [
        ("MXFP4", "block = (1, 32, 1)"),
        ("int8:row", "block = (1, sizes.y, 1)"),
        ("int8:axis1", "block = (sizes.x, 1, sizes.z)"),
        ("e4m3:64x128", "block = (1, 64, 128)"),
        ("int8", "block = sizes"),
    ],
)
def test_the_heading_says_how_to_cut_the_tensor(capsys, scheme, advice):
    assert advice in printed(scheme, capsys).replace("\n//", "")


def test_an_unknown_scheme(capsys):
    assert _cli.main(["wgsl", "int4:sideways"]) == 1
    assert "sideways" in capsys.readouterr().err


@pytest.mark.parametrize("scheme", ["e4m3", "f32", "int3:none"])
def test_elements_past_2_to_the_32_bits_do_not_wrap_around(gpu, capsys, scheme):
    """An entry point is added that reports where the shader would put these elements."""
    indices, row_length = [0, 2**27, 2**29 + 5, 2**30 - 1], 1001
    source = (
        printed(scheme, capsys)
        + f"""
    @compute @workgroup_size(1)
    fn report() {{
      for (var i = 0u; i < {len(indices)}u; i++) {{
        let position = code_position(input[i]);
        atomicStore(&codes_out[2u * i], position.word);
        atomicStore(&codes_out[2u * i + 1u], position.bit);
      }}
      store_element(1u << 27u, Stored(7u, 0u));
    }}"""
    )
    x = torch.tensor(indices + [0] * (row_length - len(indices)), dtype=torch.int32)
    program = Program(gpu.handle, source, x, (1, 1, row_length), (1, 1, row_length))
    program.run("report", [0, INPUT, OUTPUT, CODES], "one", 1)
    bits = fb.scheme(scheme).element.bits
    row_bits = 8 * math.ceil(row_length * bits / 8)
    wanted = [list(divmod(i // row_length * row_bits + i % row_length * bits, 32)) for i in indices]
    assert program.take(CODES, x[:8].view(4, 2)).tolist() == wanted
    assert program.take(OUTPUT, x[:1]) == 0
