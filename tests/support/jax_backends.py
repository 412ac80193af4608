"""The JAX back ends of the conformance suite."""

import contextlib
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from backends import Backend, call_op, differentiable

from qknorm._frontends.jax import plain

# Nearly every test compiles a program of its own, and runs it once.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):  # it halves the time to compile, but an unknown flag is fatal
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


class Jax(Backend):
    examples, writes_out = 25, False
    wrap, unwrap = staticmethod(jnp.asarray), staticmethod(np.asarray)

    def needs_x64(self, x):
        return x.dtype.itemsize == 8

    def precision_for(self, arguments):
        arrays = [x for x in arguments.values() if isinstance(x, np.ndarray)]
        return jax.enable_x64(any(map(self.needs_x64, arrays)))

    def forward(self, **arguments):
        with self.precision_for(arguments):
            return super().forward(**arguments)

    def gradients(self, upstream, **arguments):
        with self.precision_for(arguments):
            return super().gradients(upstream, **arguments)

    def differentiate(self, arguments, upstream):
        leaves = {name: arguments[name] for name in differentiable(arguments)}

        @jax.jit
        def gradients(leaves, upstream):
            return jax.vjp(lambda leaves: call_op(arguments | leaves), leaves)[1](upstream)[0]

        return gradients(leaves, upstream)


class JaxPlain(Jax):
    """What GPUs and TPUs run. Float64 stays off unless the input has it."""

    examples = 15
    _run = staticmethod(jax.jit(plain.forward, static_argnums=0))

    def needs_x64(self, x):
        return x.dtype == np.float64

    @contextlib.contextmanager
    def context(self):
        with mock.patch("qknorm._frontends.jax._run", self._run):
            yield


JAX_BACKENDS = [Jax("jax"), JaxPlain("jax-plain")]
