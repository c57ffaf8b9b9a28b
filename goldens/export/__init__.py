"""Export a model to JSON, C or WebGPU, and run it through the back ends that it is deployed on."""

from goldens.export.api import export_model
from goldens.export.backends import C, OnnxRuntime, TorchExport, WebGPU
from goldens.export.errors import ExportError

__all__ = ["C", "ExportError", "OnnxRuntime", "TorchExport", "WebGPU", "export_model"]
