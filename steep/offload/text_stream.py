"""Runs the text half of each double block on another device, through the host's own block.

The block gets a text state that lives on that device. Its layers' stand-ins hand query, key and value to the main
device and take the attention's output back, so nothing of the block's forward is restated.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..blocks import has_foreign_patch
from ..families import Family, Transformer, has_foreign_forward
from ..overrides import overriding
from .link import Link, Mark, Parcel
from .modulation import finish, linear_of, same_tensor

# Both take a layer's path and its input, and give a tensor on the text device.
Remote = Callable[[str, Tensor], Tensor]


def text_layer_paths(family: Family, transformer: Transformer) -> list[str]:
    half = family.text_half
    return family.block_layers(transformer, (*half.projections, half.output, half.mlp)) if half else []


def text_modulation_paths(family: Family, transformer: Transformer) -> list[str]:
    return family.block_layers(transformer, (family.text_half.modulation,)) if family.text_half else []


class TextStream:
    def __init__(
        self,
        family: Family,
        transformer: Transformer,
        link: Link,
        devices: tuple[torch.device, torch.device],
        run_layer: Remote,
        modulation_values: Remote | None,
    ) -> None:
        """`modulation_values` is None where the text's Modulation stays on the main device."""
        assert family.text_half is not None
        self.family, self.half, self.transformer, self.link = family, family.text_half, transformer, link
        self.main, self.device = devices
        self.run_layer, self.modulation_values = run_layer, modulation_values
        self.blocks = getattr(transformer, family.blocks["double_block"])
        self.modulation_paths = text_modulation_paths(family, transformer)
        self.in_host_block = False  # elsewhere, callers get each result where they asked for it
        self.text_is_away = False
        self.attention_done: Mark = None
        self.sent_ahead: tuple[Tensor, dict[str, Parcel]] | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for index, block in enumerate(self.blocks):
                if "forward" not in vars(block):  # another pack's forward may use the text anywhere
                    stack.enter_context(overriding(block, partial(self._block, index, block.forward)))
                if name := self.half.first_after_attention:
                    stack.enter_context(block.get_submodule(name).register_forward_pre_hook(self._note_attention))
            for path in text_layer_paths(self.family, self.transformer):
                stack.enter_context(overriding(self._module(path), partial(self._layer, path)))
            for path in self.modulation_paths:
                module = self._module(path)
                stack.enter_context(
                    overriding(module, partial(self._modulation, path, getattr(module, "layer", module)))
                )
            yield

    def _module(self, path: str) -> Any:
        return self.transformer.get_submodule(path.removeprefix("diffusion_model."))

    def _block(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        name, position = self.half.argument
        inputs = list(args)
        holder, key = (kwargs, name) if name in kwargs else (inputs, position)
        holder[key] = self._enter_block(index, holder[key])  # type: ignore[index]
        outputs = list(forward(*inputs, **kwargs))
        outputs[self.half.result] = self._leave_block(
            index, outputs[self.half.result], kwargs.get("transformer_options")
        )
        return tuple(outputs)

    @torch.compiler.disable
    def _enter_block(self, index: int, text: Tensor) -> Tensor:
        self.in_host_block, self.attention_done = True, None
        was_away, self.text_is_away = self.text_is_away and index > 0, True
        return text if was_away else self.link.move(text, self.device)

    @torch.compiler.disable
    def _leave_block(self, index: int, text: Tensor | None, options: dict[str, Any] | None) -> Tensor | None:
        self.in_host_block = False
        following = self.blocks[index + 1] if index + 1 < len(self.blocks) else None
        self.text_is_away = not (
            following is None
            or options is None
            or getattr(vars(following).get("forward"), "func", None) != self._block
            or "double_block" in options.get("patches", {})
            or any(has_foreign_patch(options, ("double_block", each)) for each in (index, index + 1))
            or has_foreign_forward(self.transformer)
        )
        return text if self.text_is_away or text is None else self.link.move(text, self.main)

    @torch.compiler.disable
    def _note_attention(self, *_: Any) -> None:
        """The host queues the image half's rest first. The text's copy need not wait for that."""
        self.attention_done = self.link.mark(self.main)

    @torch.compiler.disable
    def _layer(self, path: str, x: Tensor) -> Tensor:
        if not self.in_host_block:
            return self.link.move(self.run_layer(path, self.link.move(x, self.device)), self.main)
        if path.endswith(self.half.output):
            x = self.link.move(x, self.device, self.attention_done)
        result = self.run_layer(path, x)
        return self.link.move(result, self.main) if path.endswith(self.half.projections) else result

    @torch.compiler.disable
    def _modulation(self, path: str, layer: nn.Module, vector: Tensor) -> Any:
        if self.modulation_values is not None:
            values = self.modulation_values(path, vector)
            values = values if self.in_host_block else self.link.move(values, self.main)
        elif self.in_host_block:
            values = self._send_ahead(path, vector)
        else:
            values = linear_of(layer)(F.silu(vector))
        return finish(layer, vector, values)

    def _send_ahead(self, path: str, vector: Tensor) -> Tensor:
        """All blocks' values go at the first block, or each block's text would wait for the image half before it."""
        if path == self.modulation_paths[0]:
            activated = F.silu(vector)
            values = {each: linear_of(self._module(each))(activated) for each in self.modulation_paths}
            self.sent_ahead = vector, {each: self.link.send(value, self.device) for each, value in values.items()}
        if self.sent_ahead and same_tensor(self.sent_ahead[0], vector):
            return self.link.receive(self.sent_ahead[1][path])
        return self.link.move(linear_of(self._module(path))(F.silu(vector)), self.device)
