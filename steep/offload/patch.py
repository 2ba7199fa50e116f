"""Connects both offload nodes to the host. They share one layout, so either order gives the same model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP, WrapperExecutor, WrappersMP
from torch import Tensor

from ..families import family_of
from ..invariants import with_invariants
from ..overrides import overriding
from ..run import KEY, Run, feature_of, with_feature
from .layers import put_back, stand_ins, take_out
from .layout import Decision, decide, tokens_in
from .link import Link
from .modulation import ModulationServer, finish
from .places import Places
from .table import Table
from .text_stream import TextStream, text_modulation_paths

FEATURE = "offload"


def with_offload(model: ModelPatcher, node: str, device: str) -> ModelPatcher:
    earlier = feature_of(model, FEATURE)
    offload = Offload({**(earlier.requests if isinstance(earlier, Offload) else {}), node: device})
    model = with_feature(with_invariants(model), FEATURE, offload)
    model.remove_callbacks_with_key(CallbacksMP.ON_DETACH, KEY)
    model.add_callback_with_key(CallbacksMP.ON_DETACH, KEY, offload.detached)
    take_out(model, list(decide(model, offload.requests).layout))
    return model


class Offload:
    """The feature, and what it keeps between runs: the loaded layers and the last table."""

    def __init__(self, requests: dict[str, str]) -> None:
        self.requests = requests
        self.places: Places | None = None
        self.table: Table | None = None
        self.is_running = False

    @contextmanager
    def __call__(self, run: Run) -> Iterator[None]:
        # Decided anew: later nodes may have reloaded the model or moved it, and only now is the size known.
        decision = decide(run.patcher, self.requests, tokens_in(run.noise, run.conds()))
        run.record.notes += decision.notes
        run.record.warnings += decision.warnings
        self._arrange(run.patcher, decision)
        self.is_running = True
        try:
            with ExitStack() as stack:

                def start(executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Tensor:
                    stack.enter_context(self._serving(run, decision, server))
                    return executor(*args, **kwargs)

                if decision.layout:
                    server = self._server(run, decision)
                    run.wrap(WrappersMP.SAMPLER_SAMPLE, start)  # the first point at which the main model is loaded
                yield
        finally:
            self.is_running = False
            put_back(run.patcher)

    def detached(self, patcher: ModelPatcher, unpatch_all: bool) -> None:
        """Frees the other device when the host unloads the model or turns to a branch without this node."""
        if self.places is None or self.is_running:
            return
        still_loaded = any(each and each.model is patcher.model for each in comfy.model_management.loaded_models())
        if unpatch_all or not still_loaded:
            self.places.unload()

    def _arrange(self, patcher: ModelPatcher, decision: Decision) -> None:
        take_out(patcher, list(decision.layout))
        if patcher.is_dynamic() and patcher.model.current_weight_patches_uuid != patcher.patches_uuid:
            # Dynamic loading would otherwise leave another branch's copy of these layers in VRAM.
            patcher.unpatch_model(patcher.offload_device)
        if self.places is None or not self.places.suits(patcher, decision.layout):
            if self.places:
                self.places.unload()
            self.places, self.table = Places(patcher, decision.layout), None

    def _server(self, run: Run, decision: Decision) -> ModulationServer:
        transformer = run.patcher.get_model_object("diffusion_model")
        family = family_of(transformer)
        assert family is not None and self.places is not None
        in_place = text_modulation_paths(family, transformer) if decision.text_device else []
        server = ModulationServer(run, family, self.places, Link(), decision.modulation_paths, set(in_place))
        server.earlier_table = self.table
        return server

    @contextmanager
    def _serving(self, run: Run, decision: Decision, server: ModulationServer) -> Iterator[None]:
        places, link, main = server.places, server.link, run.patcher.load_device

        @torch.compiler.disable
        def modulate(path: str, vector: Tensor) -> Any:
            return finish(places.layers[path], vector, server.values(path, vector))

        def run_layer(path: str, x: Tensor) -> Tensor:
            with places.using(path) as layer:
                return layer(x)

        with ExitStack() as stack:
            stack.enter_context(places.loaded(run.patcher))
            by_path = stand_ins(run.patcher)
            for path in decision.modulation_paths:
                stack.enter_context(overriding(by_path[path], partial(modulate, path)))
            if decision.text_device:
                values = server.values if decision.modulation_paths else None
                transformer, devices = run.patcher.get_model_object("diffusion_model"), (main, decision.text_device)
                stack.enter_context(
                    TextStream(server.family, transformer, link, devices, run_layer, values).installed()
                )
            yield
            self.table = server.put_away()
        figures = {"bytes_moved": link.bytes_sent + server.bytes_streamed, "seconds_waited": link.seconds_waited(main)}
        if decision.modulation_paths:
            decision.figures["modulation"] |= server.figures()
            if server.calls_on_demand:
                run.record.note(f"Modulation was computed on demand {server.calls_on_demand} times, which is slower.")
        run.record.sections["offload"] = decision.figures | figures
