"""The errors that snell raises on purpose. Each message names its cause."""


class SnellError(Exception):
    """The base of every error that snell raises on purpose."""


class GraphError(SnellError, ValueError):
    """A graph was built wrongly: a repeated name, no outputs, a tensor of another graph."""


class ShapeError(GraphError):
    """Shapes or sizes don't fit together."""


class DTypeError(GraphError, TypeError):
    """An operation or an argument has a dtype that it can't take."""


class ArgumentError(SnellError, ValueError):
    """An argument or a setting is missing, unknown or invalid."""


class OutOfRangeError(SnellError, IndexError):
    """An index lies outside the tensor that it reads or writes."""


class DivisionError(SnellError, ZeroDivisionError):
    """An integer was divided by zero."""


class CheckError(SnellError, RuntimeError, ValueError):
    """A call's values break a condition, such as a model's assertion or a probability's range."""


class ResourceError(SnellError, MemoryError):
    """The machine has too little memory for the job."""


class DeviceError(SnellError):
    """A device is unknown or can't be used."""


class ModelError(SnellError):
    """A model can't be found, read or run as it is configured."""


class UnsupportedError(SnellError, NotImplementedError):
    """Another framework's program has an operation, a dtype or a device that snell lacks."""


class MissingError(UnsupportedError, AttributeError):
    """snell has no function, or a tensor no method, of that name."""


class CacheError(SnellError):
    """Tuning records can't be exported or imported, or the cache can't be changed."""


class ProgramFileError(SnellError):
    """A program can't be saved, or its file can't be read or is refused."""


class CheckpointError(SnellError):
    """A checkpoint can't be written or read, or doesn't fit the program."""


class UntunedError(SnellError):
    """In strict mode, a kernel has no tuning record for this machine."""


class CompilerError(SnellError):
    """A fault in snell itself, such as generated code that doesn't compile."""


class AliasWarning(RuntimeWarning):
    """A value is read that an earlier `x += y` would have changed in PyTorch, and left here."""


class CacheWarning(RuntimeWarning):
    """The cache holds an entry in a newer format, or a tuning record that is stale."""


class FallbackWarning(RuntimeWarning):
    """An operation that snell lacks runs in PyTorch."""


class MiscompileWarning(RuntimeWarning):
    """A candidate kernel crashed or disagreed with the reference, and was thrown away."""


def memory_size(nbytes: int) -> str:
    """As messages give it."""
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MiB"
