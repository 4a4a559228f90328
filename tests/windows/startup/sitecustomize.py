"""Each Python under Wine imports this as it starts, so snell's own child processes do too."""

import os
from xmlrpc.client import ServerProxy

from snell.backends.cpu import toolchain


def compile_library(source, target, flags=()):
    names = target.isa.name, target.architecture, target.system
    with ServerProxy(os.environ["TEST_COMPILER_URL"], use_builtin_types=True) as compiler:
        return compiler.compile_library(source, *names, list(flags))


toolchain.compile_library = compile_library
