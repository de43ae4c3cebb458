"""float32 products are not rounded to TF32, and the user's own code keeps its precision."""

import numpy as np
import pytest

from td3.algorithm.compiled import CompiledLearner
from td3.backend.base import BACKEND_NAME, create_backend, ops
from td3.config.resolution import resolve_config
from td3.types import EnvSpec

pytestmark = pytest.mark.backend


def get_precision_option():
    if BACKEND_NAME == "jax":
        import jax

        return jax.config.jax_default_matmul_precision
    import tensorflow as tf

    return (
        "tensorfloat32" if tf.config.experimental.tensor_float_32_execution_enabled() else "float32"
    )


def test_compiled_product_keeps_bits_that_tf32_rounds():
    x = np.full((256, 256), 1 + 2.0**-12, np.float32)  # TF32 has 10 mantissa bits
    product = create_backend().compile_function(ops.matmul, [])(x, np.eye(256, dtype="float32"))()
    np.testing.assert_array_equal(product, x)


@pytest.mark.parametrize(
    ("precision", "expected"),
    [("float32", "float32"), ("mixed", "float32"), ("tf32", "tensorfloat32")],
)
def test_precision_applies_only_while_compiled_function_runs(precision, expected):
    config = resolve_config("td3", {"hidden_sizes": (2,), "precision": precision})
    # On JAX, a CPU needs the option only if a compiler may target another device.
    compiler = (lambda function: function) if BACKEND_NAME == "jax" else None
    rng = np.random.default_rng(0)
    backend = CompiledLearner(config, EnvSpec(1, 1), rng, compiler=compiler).backend
    user_option, observed_options = get_precision_option(), []

    def record_option():
        observed_options.append(get_precision_option())

    def observe_precision(x):
        if BACKEND_NAME == "jax":  # reads the option when it traces
            record_option()
        else:  # reads it when it runs
            import tensorflow as tf

            tf.py_function(record_option, [], [])
        return x

    backend.compile_function(observe_precision, [])(np.zeros(1, np.float32))()

    assert observed_options == [expected]
    assert get_precision_option() == user_option != "float32"
