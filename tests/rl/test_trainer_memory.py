import jax
import pytest

from benchmarks import trainer as benchmark

pytestmark = pytest.mark.oldest


@pytest.mark.parametrize(("dtype", "has_kept"), [("float32", False), ("bfloat16", False), ("float32", True)])
def test_at_full_size_the_gradient_needs_at_most_2_gib(dtype, has_kept):
    *arrays, kept = jax.eval_shape(lambda: benchmark.inputs(*benchmark.FULL_SIZE, dtype, 0))
    program = benchmark.gradient(benchmark.trainer, entropy=True).lower(*arrays, kept if has_kept else None)
    assert program.compile().memory_analysis().temp_size_in_bytes <= 2 * 2**30
