"""Serves the Modulation layers of one run from a table, and computes on demand whatever the table lacks."""

import copy
from collections.abc import Collection, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from comfy.samplers import CFGGuider
from torch import Tensor, nn

from ..clock import Stamp
from ..conds import Cond
from ..families import Family
from ..run import Run
from ..samplers import sampler_name
from .layers import weight_bytes
from .link import Link, Parcel
from .places import Places
from .table import MAX_BYTES, Table


def linear_of(layer: nn.Module) -> Any:
    """Every family's Modulation is a SiLU, this linear layer, and at most a split of its output."""
    return list(layer.children())[-1]


def finish(layer: nn.Module, vector: Tensor, values: Tensor) -> Any:
    """What the layer returns for `vector`, given its linear map's values: the layer's own forward shapes them."""
    front = copy.copy(layer)
    shaped = {next(reversed(layer._modules)): lambda activated: values.view(*activated.shape[:-1], -1)}
    vars(front)["_modules"] = {**layer._modules, **shaped}
    return type(layer).forward(front, vector)


def same_tensor(one: Tensor, other: Tensor) -> bool:
    """Also true of reshaped views. Both must still be held, or an address could have been reused."""
    return one is other or (one.data_ptr(), one.numel()) == (other.data_ptr(), other.numel())


class ModulationServer:
    def __init__(
        self, run: Run, family: Family, places: Places, link: Link, paths: list[str], used_in_place: Collection[str]
    ) -> None:
        """`paths` are in block order. Values of those `used_in_place` stay on the device that computes them."""
        self.run, self.family, self.places, self.link = run, family, places, link
        self.paths, self.used_in_place = paths, used_in_place
        self._prefixes = tuple(f"{path}." for path in paths)
        self.main = run.patcher.load_device
        self.table: Table | None = None
        self.earlier_table: Table | None = None  # the last run's
        self.tabled_until = 0
        self.calls_on_demand = self.bytes_streamed = 0
        self.spans: list[tuple[Stamp, Stamp]] = []  # of each table computed
        self._vector: Tensor | None = None  # held, so that its address is not reused
        self._rows: dict[torch.device, Tensor] = {}

    def values(self, path: str, vector: Tensor) -> Tensor:
        """What the layer's linear map gives for this conditioning vector."""
        if self._vector is None or not same_tensor(self._vector, vector):
            self._find_rows(vector)
        if not self._rows:
            return self.link.receive(self._compute(path, self._sent_to(path, F.silu(vector))))
        assert self.table is not None
        column = self.link.receive(self.table.values[path])
        return column.index_select(0, self._rows[column.device])

    def figures(self) -> dict[str, Any]:
        seconds = sum(end.seconds_since(start) for start, end in self.spans)
        return {"tables_computed": len(self.spans), "table_seconds": seconds, "on_demand": self.calls_on_demand}

    def put_away(self) -> Table | None:
        """The table to keep for the next run, in system memory."""
        if self.table is None or not self.spans:
            return self.earlier_table
        values = {path: Parcel(self.link.receive(parcel).cpu()) for path, parcel in self.table.values.items()}
        return Table(self.table.origin, self.table.vectors.cpu(), values)

    def _find_rows(self, vector: Tensor) -> None:
        """The only host wait: once for each distinct vector of a model call."""
        self._vector, self._rows = vector, {}
        hooked = any(key.startswith(self._prefixes) for key in self.run.patcher.hook_backup)
        if not hooked and self.run.record.steps_finished >= self.tabled_until:
            self._make_table(vector.dtype)
        rows = None if hooked or self.table is None else self.table.rows_for(vector)
        if rows is None:
            self.calls_on_demand += 1
        else:
            self._rows = {device: rows.to(device) for device in {self._target(path) for path in self.paths}}

    def _make_table(self, dtype: torch.dtype) -> None:
        """For all conds, and as many of the coming steps as fit."""
        first, prompts = self.run.record.steps_finished, _distinct_prompts(self._conds_in_use())
        row_bytes = sum(linear_of(self.places.layers[path]).out_features for path in self.paths) * dtype.itemsize
        sigmas = self.run.schedule.sigmas[first:][: MAX_BYTES // row_bytes // max(len(prompts), 1)]
        self.tabled_until, self.table = first + max(len(sigmas), 1), None
        origin, earlier = (self.run.patcher.patches_uuid, dtype, *prompts, *sigmas), self.earlier_table
        if earlier and earlier.origin == origin:
            values = {path: Parcel(parcel.tensor.to(self._target(path))) for path, parcel in earlier.values.items()}
            self.table = Table(origin, earlier.vectors.to(self.main), values)
        elif sigmas and prompts:
            start = Stamp(self.main)
            vectors = torch.cat([self._vectors(sigmas, prompt, dtype) for prompt in prompts.values()])
            one_path_on = {self.places.device(path): path for path in self.paths}
            inputs = {device: self._sent_to(path, F.silu(vectors)) for device, path in one_path_on.items()}
            values = {path: self._compute(path, inputs[self.places.device(path)]) for path in self.paths}
            self.table = Table(origin, vectors, values)
            self.spans.append((start, Stamp(self.main)))

    def _conds_in_use(self) -> list[Cond]:
        guider = self.run.guider
        forced = guider.model_options.get("disable_cfg1_optimization") or "cfg_pp" in sampler_name(self.run.sampler)
        unused = "negative" if type(guider) is CFGGuider and guider.cfg == 1 and not forced else None
        return [cond for name, side in guider.conds.items() if name != unused for cond in side or ()]

    def _vectors(self, sigmas: list[float], prompt: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
        model = self.run.patcher.model
        timesteps = model.model_sampling.timestep(torch.tensor(sigmas, device=self.main)).float()
        prompt = {name: tensor.to(self.main, dtype) for name, tensor in prompt.items()}
        assert self.family.conditioning is not None
        return self.family.conditioning(model.diffusion_model, timesteps, prompt, dtype)

    def _target(self, path: str) -> torch.device:
        return self.places.device(path) if path in self.used_in_place else self.main

    def _sent_to(self, path: str, x: Tensor) -> Tensor:
        return self.link.move(x, self.places.device(path)) if self.places.is_resident(path) else x

    def _compute(self, path: str, activated: Tensor) -> Parcel:
        with self.places.using(path) as layer:
            values = _product(linear_of(layer), activated)
        if not self.places.is_resident(path) and self.main.type != "cpu":
            self.bytes_streamed += weight_bytes([layer])
        travels = self.places.is_resident(path) and path not in self.used_in_place
        return self.link.send(values, self.main) if travels else Parcel(values)


def _product(linear: Any, x: Tensor) -> Tensor:
    plain = type(linear.weight) is nn.Parameter and linear.weight.dtype == x.dtype and not linear.weight_function
    if not (plain and x.is_cpu and x.ndim == 2 and len(x) > 8 and linear.bias is not None and not linear.bias_function):
        return linear(x)
    # CPU kernels share out this orientation among threads twice as well, given whole vectors of 16 columns.
    columns = F.pad(x, (0, 0, 0, -len(x) % 16)).T
    return torch.addmm(linear.bias[:, None], linear.weight, columns).T[: len(x)].contiguous()


def _distinct_prompts(conds: list[Cond]) -> dict[Hashable, dict[str, Tensor]]:
    """Each distinct pair of pooled text and guidance, as tensors of one row."""
    prompts: dict[Hashable, dict[str, Tensor]] = {}
    for cond in conds:
        parts = {name: getattr(cond["model_conds"].get(name), "cond", None) for name in ("y", "guidance")}
        tensors = {name: part for name, part in parts.items() if isinstance(part, Tensor)}
        for row in range(max(map(len, tensors.values()), default=1)):
            prompt = {name: tensor[row % len(tensor)][None] for name, tensor in tensors.items()}
            prompts[tuple((name, *each.flatten().tolist()) for name, each in prompt.items())] = prompt
    return prompts
