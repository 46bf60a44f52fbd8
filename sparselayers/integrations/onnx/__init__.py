"""ONNX, which has sparse storage but no sparse operators. Nothing here imports it until used."""

from sparselayers.integrations.onnx.export import export_onnx

__all__ = ["export_onnx"]
