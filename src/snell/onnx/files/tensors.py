"""The values of a file's tensors, which may lie in other files beside it."""

import math
import os
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from snell.errors import ModelError
from snell.ir.dtypes import Array
from snell.onnx import elements
from snell.runtime import memory


class Tensors:
    """`file` is the model's path, unless it was given as bytes."""

    def __init__(self, file: Path | None) -> None:
        self.file = file

    def dense(self, tensor: TensorProto) -> Array:
        what = f"the tensor {tensor.name!r:.200}"
        if tensor.data_type not in elements.KNOWN:
            raise ModelError(f"{what} holds {elements.name(tensor.data_type)}, which snell lacks")
        if any(size < 0 for size in tensor.dims):
            raise ModelError(f"{what} has the shape {list(tensor.dims)}")
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor, what)
            return numpy_helper.to_array(tensor)
        except (ValueError, OverflowError) as error:
            raise ModelError(f"the data of {what} doesn't fit its shape: {error}") from None

    def sparse(self, tensor: SparseTensorProto) -> Array:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        what = f"the sparse tensor {tensor.values.name!r:.200}"
        memory.require(math.prod(tensor.dims) * values.itemsize, what)
        try:
            whole = np.zeros(tuple(tensor.dims), values.dtype)
            at = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, whole.shape)
            whole.reshape(-1)[at] = values
        except (ValueError, IndexError, TypeError) as error:
            raise ModelError(f"the indices of {what} don't fit its shape: {error}") from None
        return whole

    def _external(self, tensor: TensorProto, what: str) -> Array:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        path = self._beside(os.fsdecode(fields.get("location", "")), what)
        dtype, shape = helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
        nbytes = (math.prod(shape) * elements.bits(tensor.data_type) + 7) // 8
        offset, length = int(fields.get("offset", 0)), int(fields.get("length", nbytes))
        if offset < 0 or length < nbytes or offset + nbytes > path.stat().st_size:
            raise ModelError(
                f"{what} takes {nbytes:,} bytes from byte {offset:,} of {path.name}, which doesn't"
                f" hold them: it has {path.stat().st_size:,}"
            )
        memory.require(nbytes, what)
        # It is read and not mapped, so that to replace the file later changes nothing.
        data = np.fromfile(path, np.uint8, nbytes, offset=offset)
        if elements.bits(tensor.data_type) >= 8:
            return data.view(dtype).reshape(shape)
        packed = TensorProto(data_type=tensor.data_type, dims=shape, raw_data=data.tobytes())
        return numpy_helper.to_array(packed)

    def _beside(self, location: str, what: str) -> Path:
        where = f"{what} has its data in {location!r:.200}"
        if self.file is None:
            raise ModelError(f"{where}, so give the model's path and not its bytes")
        forms = PurePosixPath(location), PureWindowsPath(location)
        is_plain = "\0" not in location and not any(x.anchor or ".." in x.parts for x in forms)
        path = self.file.parent / location
        # In a hub's cache, the model and its data are both links into one other folder.
        homes = self.file.parent.resolve(), self.file.resolve().parent
        if not is_plain or not any(map(path.resolve().is_relative_to, homes)):
            raise ModelError(f"{where}, which is outside the model's folder")
        if not path.is_file():
            raise ModelError(f"{where}, and there is no such file beside the model")
        return path
