"""Draws results as the README's bar chart."""

import itertools
from html import escape

from tests.rigs.installed import CHECKOUT

PATH = CHECKOUT / "docs/broadcast.svg"
_WIDTH, _LEFT, _LONGEST, _ROW = 640, 150, 420, 22


def draw(results):
    scale = _LONGEST / max(max(result.ours, result.peer) for result in results)
    parts, y = [], 0
    for work, group in itertools.groupby(results, lambda result: result.work):
        peers = list(group)
        y += _ROW + 6
        parts.append(f'<text x="10" y="{y}" font-weight="bold">{escape(work)}</text>')
        bars = [("scratch stage-in", peers[0].ours, "#1f6feb")]
        for name, seconds, colour in bars + [(peer.peer_name, peer.peer, "#afb8c1") for peer in peers]:
            y, length = y + _ROW, round(seconds * scale)
            parts.append(f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{escape(name)}</text>')
            parts.append(f'<rect x="{_LEFT}" y="{y - 13}" width="{length}" height="17" fill="{colour}"/>')
            parts.append(f'<text x="{_LEFT + length + 6}" y="{y}">{seconds:.1f} s</text>')
    size = f'width="{_WIDTH}" height="{y + 16}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
