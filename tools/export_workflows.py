"""Open each workflow in the editor, and write its API-format copy and its thumbnail."""

import io
import json

from PIL import Image

from .editor import api_format, chromium, editor, open_workflow
from .environment import PACK
from .server import running_server

WORKFLOWS = sorted((PACK / "workflows").glob("*.json"))
THUMBNAIL_SIDE = 480

# Frames the pack's own nodes and the sampler, since a whole graph is unreadable at this size.
_FRAME = """(side) => {
  for (const node of app.rootGraph.nodes) node.has_errors = false;
  const { pos, size } = app.rootGraph.groups.find((group) => group.title.includes("Flux Steep"));
  const span = Math.max(size[0] + 420, size[1] + 40);
  app.canvas.ds.scale = side / span;
  app.canvas.ds.offset = [300 / app.canvas.ds.scale - pos[0] + 20, 150 / app.canvas.ds.scale - pos[1] + 20];
  app.canvas.setDirty(true, true);
}"""


def main() -> None:
    with running_server() as server, chromium() as browser, editor(browser, server) as page:
        for file in WORKFLOWS:
            open_workflow(page, file)
            copy = file.parent / "api" / file.name
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(json.dumps(api_format(page), indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
            page.evaluate(_FRAME, 720)
            page.wait_for_timeout(800)
            shot = Image.open(io.BytesIO(page.screenshot(clip={"x": 300, "y": 150, "width": 720, "height": 720})))
            shot.convert("RGB").resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.LANCZOS).save(file.with_suffix(".jpg"))
            print(f"Exported {file.name}")


if __name__ == "__main__":
    main()
