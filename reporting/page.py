"""report.md, and the same content as one self-contained web page."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Any, NamedTuple

from markdown_it import MarkdownIt

from common import files

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: white;
       max-width: 68rem; margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1rem; color: #555; margin: 0 }
h2 { font-size: 1.4rem; margin: 1.2rem 0 0.4rem }
p { margin: 0.5rem 0 }
p > strong:only-child { font-size: 1.15rem }
img { max-width: 100%; zoom: 0.8 }
table { border-collapse: collapse; display: block; overflow-x: auto; margin: 0.8rem 0;
        font-size: 0.85rem; font-variant-numeric: tabular-nums }
th, td { padding: 0.15rem 0.7rem; border-bottom: 1px solid #ddd; text-align: left }
details { border-top: 1px solid #ccc; padding: 0.5rem 0 }
summary { cursor: pointer }
summary h2 { display: inline; font-size: 1.05rem }
"""


class Section(NamedTuple):
    heading: str  # Markdown, as is each part
    parts: list[str]
    folded: bool = True


def write(folder: Path, title: str, sections: list[Section]) -> None:
    sections = [section for section in sections if section.parts]
    texts = ["\n\n".join([f"## {one.heading}", *one.parts]) for one in sections]
    files.write(folder / "report.md", "\n\n".join([f"# {title}", *texts]) + "\n")

    renderer = MarkdownIt("commonmark", {"html": False}).enable("table")
    renderer.add_render_rule("image", _embedded_image)
    body = []
    for heading, parts, folded in sections:
        top = renderer.render(f"## {heading}")
        rest = renderer.render("\n\n".join(parts), {"folder": folder})
        body.append(f"<details><summary>{top}</summary>{rest}</details>" if folded else top + rest)
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"<title>{title}</title><style>{STYLE}</style>"
    page = f"<!doctype html><html>{head}<h1>{title}</h1>"
    files.write(folder / "report.html", "\n".join([page, *body, "</html>\n"]))


def _embedded_image(renderer: Any, tokens: Any, place: int, options: Any, environment: Any) -> str:
    """A figure has an SVG too if only a browser's fonts can show its text."""
    path = environment["folder"] / tokens[place].attrs["src"]
    if path.with_suffix(".svg").exists():
        path, kind = path.with_suffix(".svg"), "svg+xml"
        tokens[place].attrs["style"] = "zoom: 1.25"  # as large as a PNG
    else:
        kind = "png"
    content = base64.b64encode(path.read_bytes()).decode()
    tokens[place].attrs["src"] = f"data:image/{kind};base64,{content}"
    return renderer.image(tokens, place, options, environment)
