"""Lays labelled pictures out in rows."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

_SIDE, _MARGIN, _LABEL = 320, 12, 52


def save_grid(rows: list[list[tuple[Image.Image, str]]], caption: str, file: Path) -> None:
    columns = max(map(len, rows))
    size = (_MARGIN + columns * (_SIDE + _MARGIN), _MARGIN + len(rows) * (_SIDE + _LABEL) + 28)
    sheet = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(sheet)
    for row, cells in enumerate(rows):
        for column, (picture, label) in enumerate(cells):
            left, top = _MARGIN + column * (_SIDE + _MARGIN), _MARGIN + row * (_SIDE + _LABEL)
            scale = _SIDE / max(picture.size)
            resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
            sheet.paste(
                picture.resize((round(picture.width * scale), round(picture.height * scale)), resampling), (left, top)
            )
            draw.multiline_text((left, top + _SIDE + 6), label, "black", ImageFont.load_default(16))
    draw.text((_MARGIN, size[1] - 26), caption, "dimgray", ImageFont.load_default(14))
    file.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(file)
