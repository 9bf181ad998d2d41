"""The page's style sheet."""

STYLE = """
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1c2330; --quiet: #5d6877; --line: #dfe3e9;
  --wire: #8792a2; --input: #e3f4e8; --weights: #e2edfc; --loss: #fdeedb; --loop: #8b4fc9;
  --c0: #2a6fd6; --c1: #d9691a; --c2: #1b9268; --c3: #b5479b; --c4: #8a7a12; --c5: #1596b3; }
@media (prefers-color-scheme: dark) { :root { --page: #14171c; --card: #1d2128; --ink: #e4e8ee; --quiet: #9ba6b5;
  --line: #333a45; --wire: #778294; --input: #1d3627; --weights: #1f314d; --loss: #45321a; --loop: #bd8cf0;
  --c0: #6aa5fa; --c1: #f59b57; --c2: #4ccb9d; --c3: #e688d0; --c4: #d3c150; --c5: #56c8e0; } }
body { margin: 0 auto; padding: 24px 20px 48px; max-width: 1180px; background: var(--page); color: var(--ink);
  font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { margin: 0; font-size: 26px; }
h2 { margin: 32px 0 10px; font-size: 19px; }
p { margin: 4px 0 10px; }
.quiet, dt, th, figcaption span, .legend { color: var(--quiet); }
dl { display: flex; flex-wrap: wrap; gap: 12px; margin: 16px 0 0; }
dl div, figure, .card { background: var(--card); border: 1px solid var(--line); border-radius: 8px; }
dl div { flex: 1 1 120px; padding: 10px 14px; }
dt, figcaption span, .legend { font-size: 13px; }
dd { margin: 0; font-size: 22px; font-weight: 600; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 360px), 1fr)); gap: 12px; }
figure { margin: 0; padding: 10px 12px 6px; break-inside: avoid; }
figcaption, .legend { display: flex; flex-wrap: wrap; gap: 0 12px; align-items: baseline; }
figcaption b { margin-right: auto; }
i { display: inline-block; width: 10px; height: 10px; margin-right: 5px; border-radius: 3px; background: var(--c); }
figure svg { display: block; width: 100%; }
figure text { fill: var(--quiet); font-size: 14px; }
.grid { stroke: var(--line); }
line.best { stroke: var(--quiet); stroke-dasharray: 3 4; }
.series path { fill: none; stroke: var(--c); stroke-width: 2.2; stroke-linejoin: round; stroke-linecap: round; }
.series circle { fill: var(--c); stroke: transparent; stroke-width: 8; }
.dense path { stroke-width: 1.6; }
.dense circle { opacity: 0; }
.series circle:hover { opacity: 1; stroke: var(--c); stroke-width: 4; }
.c0 { --c: var(--c0); } .c1 { --c: var(--c1); } .c2 { --c: var(--c2); }
.c3 { --c: var(--c3); } .c4 { --c: var(--c4); } .c5 { --c: var(--c5); } .grey { --c: var(--quiet); }
.card, .network { overflow: auto; }
.epochs { max-height: 420px; }
table { width: 100%; border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 5px 12px; text-align: right; white-space: nowrap; border-bottom: 1px solid var(--line); }
th { position: sticky; top: 0; background: var(--card); }
tr.best { background: var(--weights); font-weight: 600; }
.words th, .words td { text-align: left; vertical-align: top; }
.words td:last-child { width: 100%; white-space: normal; }
.counts { max-height: 300px; }
.counts th:last-child, .counts td:last-child { text-align: right; white-space: nowrap; }
del, ins { padding: 0 3px; border-radius: 3px; color: var(--ink); background: var(--loss); }
ins { background: var(--weights); }
.after { margin-top: 14px; }
.input { --c: var(--input); } .weights { --c: var(--weights); } .loss { --c: var(--loss); } .plain { --c: var(--card); }
.legend i { border: 1px solid var(--wire); }
.legend i.looped { border: 2px solid var(--loop); width: 8px; height: 8px; }
.legend i.back { border: 0; border-top: 2px dashed var(--loop); border-radius: 0; width: 20px; height: 3px; }
.network svg { display: block; margin: 0 auto; max-width: 100%; height: auto;
  font: 10.5px ui-monospace, Menlo, Consolas, monospace; }
.network rect { fill: var(--c); stroke: var(--wire); }
.network .looped rect { stroke: var(--loop); stroke-width: 1.6; }
.network text { fill: var(--ink); }
.network .name { font-size: 12px; font-weight: 700; }
.network .note { fill: var(--quiet); }
.network a .name { text-decoration: underline; }
.network a:hover rect { stroke: var(--c0); }
details { border-top: 1px solid var(--line); }
details > div { margin-left: 14px; border-left: 2px solid var(--line); scroll-margin-top: 72px; }
details p { padding: 0 14px; font-size: 13px; }
summary { padding: 8px 14px; cursor: pointer; font-size: 14px; }
summary b { margin-right: 8px; font: 700 13px ui-monospace, Menlo, Consolas, monospace; }
summary span { display: inline-block; }
path.wire, path.back { fill: none; stroke: var(--wire); stroke-width: 1.4; }
path.back { stroke: var(--loop); stroke-dasharray: 5 3; }
path.wire:hover, path.back:hover { stroke: var(--c1); stroke-width: 3; }
.heads { fill: var(--wire); }
"""
