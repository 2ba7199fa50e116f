"""Run the small model plain, with TeaCache Apply and with Forecast Cache, and write one picture of the three."""

import argparse
import contextlib
import webbrowser
from pathlib import Path

from .graphs import Variants, forecast, report_in, small_workflow, teacache
from .machine import hardware
from .picture_grid import save_grid
from .server import Graph, Server, running_server

# Calibrate Cache's fit to the small model; FLUX.1's published polynomial does not describe it.
COEFFICIENTS = "7607.99383, -900.252197, 32.8083466, 0.0, 0.0206195729"
CACHES = {
    "Plain": [],
    "TeaCache Apply": [teacache(threshold=0.12, coefficients=COEFFICIENTS)],
    "Forecast Cache": [forecast()],
}


def demo_graph(prompt: int, seed: int) -> Graph:
    variants = Variants(small_workflow(prompt=prompt, seed=seed))
    for name, patches in CACHES.items():
        variants.add(name, patches, picture=True)
    return variants.graph


def write_picture(server: Server, prompt: int, seed: int, file: Path) -> None:
    server.run(demo_graph(prompt, seed + 1))  # so that no variant pays for the warm-up
    shown = server.run(demo_graph(prompt, seed))
    cells = []
    for name in CACHES:
        report = report_in(shown, f"{name}.report")
        comparison = shown.get(f"{name}.compare")
        fidelity = f"PSNR {comparison['steep_comparison'][0]['psnr']:.1f} dB" if comparison else "the reference"
        figures = f"{report['passes']} passes, {report['seconds']:.2f} s, {fidelity}"
        print(f"{name}: {figures}")
        cells.append((server.picture(shown[f"{name}.picture"]), f"{name}\n{figures}"))
    save_grid([cells], f"Small trained FLUX.1 (64x64), 28 Euler steps, {hardware()}", file)
    print(f"Wrote {file}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools demo", description=__doc__)
    parser.add_argument("--prompt", type=int, default=32, choices=range(64), metavar="0-63")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("output/demo.png"))
    parser.add_argument("--editor", action="store_true", help="then leave ComfyUI's editor open on the workflow")
    arguments = parser.parse_args()
    with running_server() as server:
        write_picture(server, arguments.prompt, arguments.seed, arguments.out)
        if arguments.editor and server.process:
            address = f"{server.url}/?demo"
            print(f"The editor is at {address} until you press Ctrl+C.", flush=True)
            webbrowser.open(address)
            with contextlib.suppress(KeyboardInterrupt):
                server.process.wait()


if __name__ == "__main__":
    main()
