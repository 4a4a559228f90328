"""An ONNX file as plain records: read, checked, and with every name made unique."""
