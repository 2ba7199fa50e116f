"""Measure Forecast Cache against plain sampling with as few steps, for each class of sampler and kind of run."""

import argparse
from typing import Any

import torch

from .. import host
from ..sampling import sample
from ..small_model import NAMES, REPORT_PROMPTS, SmallModel
from .tables import markdown_table

CLASSES = {
    "Euler": ["euler"],
    "Multistep": ["dpmpp_2m", "res_multistep", "ipndm", "uni_pc"],
    "Two evaluations": ["heun", "dpm_2"],
    "Ancestral": ["euler_ancestral", "dpmpp_2s_ancestral", "lcm"],
    "SDE, fresh noise": ["er_sde", "sa_solver"],
    "SDE, Brownian": ["dpmpp_2m_sde", "dpmpp_3m_sde", "dpmpp_sde"],
    "CFG++": ["euler_cfg_pp"],
}


def cases(picture: torch.Tensor) -> list[tuple[str, str, dict[str, Any]]]:
    mask = torch.zeros(1, 1, 16, 16)
    mask[..., 3:13, 2:11] = 1
    soft = torch.linspace(0, 1, 16).expand(1, 1, 16, 16)
    return [
        *((kind, name, {"sampler": name}) for kind, names in CLASSES.items() for name in names),
        ("Mask", "euler", {"latent": picture, "noise_mask": mask}),
        ("Soft mask", "euler", {"latent": picture, "noise_mask": soft}),
        ("Denoise 0.6", "euler", {"latent": picture, "denoise": 0.6}),
        ("Beta schedule", "euler", {"scheduler": "beta"}),
    ]


def main() -> None:
    from flux_steep.steep.compare import psnr
    from flux_steep.steep.run import report_for

    parser = argparse.ArgumentParser("python -m tools benchmark-samplers", description=__doc__)
    parser.add_argument("--model", choices=NAMES, default=NAMES[0])
    parser.add_argument("--steps", type=int, default=28)
    parser.add_argument("--cfg", type=float, nargs="+", default=[1, 4])
    parser.add_argument("--only", nargs="+", help="rows by sampler or by class")
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_args()

    import comfy.sd

    small = SmallModel(options.model)
    plain = comfy.sd.load_diffusion_model(str(small.file))
    plain.set_model_compute_dtype(torch.bfloat16 if options.bf16 else torch.float32)
    cached = host.call_node("SteepForecastCache", model=plain)[0]
    prompts = small.prompt(slice(REPORT_PROMPTS.start, REPORT_PROMPTS.stop)), small.empty_prompt()
    rows = []
    for kind, name, settings in cases(sample(plain, *prompts, steps=10, seed=1).roll(1, 0)):
        if options.only and not {kind, name} & set(options.only):
            continue
        rows.append([kind, f"`{name}`"])
        for cfg in options.cfg:
            latents = [
                sample(model, *prompts, steps=steps, cfg=cfg, **settings)
                for model, steps in ((plain, options.steps), (cached, options.steps), (plain, 10))
            ]
            reference, ours, fewer = map(small.decode, latents)
            result = f"{psnr(reference, ours):.1f}" if report_for(latents[1])["skipped_calls"] else "in full"
            rows[-1].append(f"{result} / {psnr(reference, fewer):.1f}")
    print(f"PSNR in dB on {options.model}: Forecast Cache at 10 of {options.steps} steps / 10 plain steps\n")
    print(markdown_table(["Class", "Sampler", *(f"cfg {cfg:g}" for cfg in options.cfg)], rows))


if __name__ == "__main__":
    main()
