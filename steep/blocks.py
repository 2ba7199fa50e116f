"""Steps in around the transformer's blocks for one model call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from .families import Family, Transformer

Arguments = dict[str, Any]


class BlockWatcher(Protocol):
    def skips_blocks(self, arguments: Arguments) -> bool:
        """Called before every block with the host's arguments for it."""

    def at_head(self, tokens: Tensor) -> Tensor:
        """Gets the image tokens after all blocks and ControlNet additions; returns those to use."""


@contextmanager
def watching(
    transformer: Transformer, family: Family, options: dict[str, Any], watcher: BlockWatcher
) -> Iterator[dict[str, Any]]:
    """Yields the transformer options to call the model with. Other packs' block patches run inside ours."""
    replacements = options.get("patches_replace", {})
    patches = dict(replacements.get("dit", {}))
    for kind, attribute in family.blocks.items():
        for index in range(len(getattr(transformer, attribute))):
            patches[kind, index] = partial(_block, watcher, patches.get((kind, index)))
    hook = getattr(transformer, family.head).register_forward_pre_hook(partial(_head, watcher))
    try:
        yield {**options, "patches_replace": {**replacements, "dit": patches}}
    finally:
        hook.remove()


def has_foreign_patch(options: dict[str, Any], block: tuple[str, int]) -> bool:
    patch = options.get("patches_replace", {}).get("dit", {}).get(block)
    while isinstance(patch, partial) and patch.func is _block:
        patch = patch.args[1]
    return patch is not None


def _block(
    watcher: BlockWatcher, inner: Callable[..., Arguments] | None, arguments: Arguments, extra: Any
) -> Arguments:
    if _skips(watcher, arguments):
        return arguments
    return inner(arguments, extra) if inner else extra["original_block"](arguments)


# Decisions stay out of compiled graphs, which would freeze them.
@torch.compiler.disable
def _skips(watcher: BlockWatcher, arguments: Arguments) -> bool:
    return watcher.skips_blocks(arguments)


@torch.compiler.disable
def _head(watcher: BlockWatcher, head: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (watcher.at_head(inputs[0]), *inputs[1:])
