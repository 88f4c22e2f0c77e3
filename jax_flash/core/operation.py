"""What the primitives run: a function of one device's arrays, and what their axes mean.

That is all that vmap, sharding and higher derivatives need, so each is written once.
"""

from __future__ import annotations

import abc
import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_flash.core.backends import Executor
from jax_flash.problem import Inputs

PyTree = Any


class Layout(enum.Enum):
    """The axes that follow the batch axes. Any further axes, and those marked None, stay whole."""

    QUERY = ("rows", "heads")
    KEY = (None, "key_heads")
    SCORE = ("heads", "rows")


@dataclasses.dataclass(frozen=True)
class Argument:
    layout: Layout
    # Whether a batch axis may have size 1.
    broadcasts: bool = False


@dataclasses.dataclass(frozen=True)
class Result:
    """A result is a sum along the axes where it has size 1 and the query does not."""

    layout: Layout
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where an operation runs."""

    implementation: str | None = None
    # The caller's word on how the query is split.
    sharding: NamedSharding | None = None


class Operation(abc.ABC):
    """Subclasses are frozen dataclasses. The first array among their arguments is the query."""

    name: ClassVar[str]

    @abc.abstractmethod
    def describe(self, arguments: PyTree) -> PyTree:
        """An `Argument` for each array."""

    @abc.abstractmethod
    def results(self, arguments: PyTree) -> PyTree:
        """A `Result` for each array that `run` returns. It reads only shapes and dtypes."""

    @abc.abstractmethod
    def run(self, executor: Executor, arguments: PyTree) -> PyTree: ...

    def pull_back(
        self,
        placement: Placement,
        arguments: PyTree,
        perturbed: tuple[int, ...],
        cotangents: PyTree,
    ) -> list[Any] | None:
        """The gradients at `perturbed`, if there is a better way than differentiating `run`."""
        return None


@dataclasses.dataclass(frozen=True)
class Call:
    """An operation seen as a function from a flat list of arrays to another."""

    operation: Operation
    placement: Placement
    # The structure of the arguments.
    tree: Any

    def describe(self, arrays: Sequence[Any]) -> list[Argument]:
        return jax.tree.leaves(self.operation.describe(jax.tree.unflatten(self.tree, arrays)))

    def results(self, arrays: Sequence[Any]) -> list[Result]:
        return jax.tree.leaves(self.operation.results(jax.tree.unflatten(self.tree, arrays)))

    def run(self, executor: Executor, *arrays: jax.Array) -> list[jax.Array]:
        if 0 in arrays[0].shape:
            # With no queries, every result is empty or an empty sum.
            return [jnp.zeros(result.shape, result.dtype) for result in self.results(arrays)]
        return jax.tree.leaves(self.operation.run(executor, jax.tree.unflatten(self.tree, arrays)))


def describe_inputs(
    inputs: Inputs, score_wanted: tuple[int, ...] = (), output_wanted: tuple[int, ...] = ()
) -> PyTree:
    """An operand whose gradient is wanted cannot broadcast over a vmapped axis."""

    def operands(layout: Layout, count: int, wanted: tuple[int, ...]) -> PyTree:
        return tuple(Argument(layout, broadcasts=i not in wanted) for i in range(count))

    key: PyTree = Argument(Layout.KEY, broadcasts=True)
    query: PyTree = Argument(Layout.QUERY)
    return Inputs(
        query,
        key,
        key,
        operands(Layout.SCORE, len(inputs.score_operands), score_wanted),
        operands(Layout.QUERY, len(inputs.output_operands), output_wanted),
    )
