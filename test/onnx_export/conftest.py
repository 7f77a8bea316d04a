import collections

import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator


class Exported:
    """A file that has passed ONNX's checker."""

    def __init__(self, path):
        onnx.checker.check_model(path, full_check=True)
        self.path, self.model = path, onnx.load(path)
        (imported,) = self.model.opset_import
        assert imported.domain == ""
        self.opset, graph = imported.version, self.model.graph
        self.operators = collections.Counter(node.op_type for node in graph.node)
        self.tensors = {each.name: each for each in graph.initializer}
        self.nbytes = sum(len(each.raw_data) for each in graph.initializer)

    def type_of(self, name):
        return onnx.TensorProto.DataType.Name(self.tensors[name].data_type)

    def run(self, *inputs, optimized=False, settings=()):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        if not optimized:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        for setting in settings:
            options.add_session_config_entry(*setting)
        return self._results(onnxruntime.InferenceSession(self.path, options), inputs)

    def run_reference(self, *inputs):
        """ONNX's own evaluator has the types that onnxruntime lacks on a CPU."""
        return self._results(ReferenceEvaluator(self.model), inputs)

    def _results(self, runner, inputs):
        pairs = zip(self.model.graph.input, inputs, strict=True)
        return [torch.tensor(y) for y in runner.run(None, {n.name: x.numpy() for n, x in pairs})]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def export(tmp_path):
    """Exports a module, an exported program, or a function of one tensor."""
    torch.manual_seed(0)

    def run(model, *inputs, **options):
        if not isinstance(model, (torch.nn.Module, torch.export.ExportedProgram)):
            model = Function(model)
        if isinstance(model, torch.nn.Module):
            model.eval()
        torch.onnx.export(model, inputs, path := str(tmp_path / "model.onnx"), **options)
        return Exported(path)

    return run
