// The charts of one profile window.

const PART_NAMES = { transfer: "exposed transfer", wait: "exposed wait", unmatched: "exposed, unmatched" };
const BAR_NAMES = { host: "phase of the step", compute: "compute", wait: "wait", unmatched: "unmatched communication", transfer: "transfer" };
const MOST_RANK_ROWS = 32;
const BAR_PIXELS = 2;
const timeTicks = (isNarrow) => ({ tickangle: 0, nticks: isNarrow ? 4 : 10 });
const ranksNamed = (label) => (label === "others" ? "other ranks" : `${label.includes("-") ? "ranks" : "rank"} ${label}`);

function laneLabel(rank, straggler, isNarrow) {
  if (rank !== straggler) return `rank ${rank} `;
  return `<span style="color:${css("critical")}"><b>${isNarrow ? "" : "straggler: "}rank ${rank}</b></span> `;
}

// Ranks lie at their place in the list, since the traced ones need not be neighbours.
CHARTS.ranks = ({ ranks, straggler }, { isNarrow }) => {
  const parts = Object.entries(ranks.parts);
  const places = [...ranks.rank.keys()];
  const totals = places.map((at) => parts.reduce((sum, [, times]) => sum + times[at], 0));
  const [size, unit] = unitOf(largest(totals), TIME);
  const time = (room) => axis({ ticksuffix: ` ${unit} `, range: [0, (room * largest(totals)) / size || 1], fixedrange: true });
  const named = (part) => PART_NAMES[part] ?? part;
  const legend = parts.map(([part]) => [named(part), colour(part)]);
  const lines = (at) => (at in totals ? [`rank ${ranks.rank[at]}`, ...parts.map(([part, times]) => `${named(part)} ${say(times[at], TIME)}`)] : null);

  if (places.length <= MOST_RANK_ROWS) {
    const traces = parts.map(([part, times]) => ({
      type: "bar", orientation: "h", y: places, x: times.map((each) => each / size),
      marker: { color: colour(part), line: { color: css("card"), width: 1 } },
    }));
    const yaxis = axis({
      range: [places.length - 0.5, -0.5], showgrid: false, fixedrange: true,
      tickvals: places, ticktext: ranks.rank.map((rank) => laneLabel(rank, straggler, isNarrow)),
    });
    const shape = layout(56 + places.length * (places.length > 8 ? 18 : 28), { barmode: "stack", bargap: 0.25, xaxis: { ...time(1), ...timeTicks(isNarrow) }, yaxis });
    return { traces, shape, legend, describe: ({ y }) => lines(Math.round(y)) };
  }
  // Too many for a row each: one column for each rank, drawn as areas, which stay quick.
  const x = places.flatMap((at) => [at - 0.5, at + 0.5]);
  const traces = parts.map(([part, times]) => ({
    x, y: twice(times.map((each) => each / size)), stackgroup: "time", mode: "none", fillcolor: colour(part),
  }));
  const late = ranks.rank.indexOf(straggler);
  const annotations = late < 0 ? [] : [{
    x: late, y: totals[late] / size, ax: 0, ay: -22, text: `<b>rank ${straggler}</b>`,
    font: { color: css("critical") }, arrowcolor: css("critical"), arrowhead: 2, arrowwidth: 1.5,
  }];
  const xaxis = axis({ title: titled("rank (drag to zoom)"), range: [-0.5, places.length - 0.5], ...sparseTicks(ranks.rank.map(String), isNarrow ? 4 : 16) });
  const describe = ({ x: at, reach }) => lines(late >= 0 && Math.abs(at - late) <= BAR_PIXELS * reach ? late : Math.round(at));
  return { traces, shape: layout(300, { annotations, xaxis, yaxis: time(1.18) }), legend, describe };
};

function heatmap({ rows, columns, cells, units, scale, across, down, lines }) {
  const top = largest(cells.flat());
  const [size, unit] = unitOf(top, units);
  const trace = {
    type: "heatmap",
    x: [...columns.keys()],
    y: [...rows.keys()],
    z: cells.map((row) => row.map((value) => (value === null ? null : value / size))),
    zmin: 0,
    zmax: top / size || 1,
    xgap: columns.length > 32 ? 0 : 2,
    ygap: rows.length > 32 ? 0 : 2,
    colorscale: colourScale(scale),
    showscale: top > 0,
    colorbar: { thickness: 10, outlinewidth: 0, ticksuffix: ` ${unit}`, ypad: 0, exponentformat: "none" },
  };
  const ranks = (labels, text, most, range) => axis({
    title: titled(text), ticks: "", range, ...sparseTicks(labels.map((label) => label.split("-")[0]), most),
  });
  const shape = layout(Math.min(146 + 36 * rows.length, 416), {
    plot_bgcolor: css("soft"),
    xaxis: ranks(columns, across, columns.length > 16 ? 4 : 8, [-0.5, columns.length - 0.5]),
    yaxis: ranks(rows, down, 16, [rows.length - 0.5, -0.5]),
  });
  const describe = ({ x, y }) => (Math.round(y) in rows && Math.round(x) in columns ? lines(Math.round(y), Math.round(x)) : null);
  return { traces: [trace], shape, describe };
}

CHARTS.waits = ({ waits: { rows, columns, cells, width } }) => heatmap({
  rows, columns, cells, units: TIME, scale: "heat", across: "rank that waited", down: "rank that was late",
  lines: (y, x) => cells[y][x] && [`${ranksNamed(columns[x])} waited ${say(cells[y][x], TIME)}${width > 1 ? " on average" : ""} for ${ranksNamed(rows[y])}`],
});

CHARTS.links = ({ links }, { measure, kind = Object.keys(links)[0] }) => {
  const { labels, bytes, gbps, slow, remarks } = links[kind];
  const remarkAt = new Map(remarks.map(([y, x, remark]) => [`${y} ${x}`, remark]));
  const lines = (y, x) => (bytes[y][x] === null ? null : [
    `${ranksNamed(labels[y])} to ${ranksNamed(labels[x])}`,
    `${say(bytes[y][x], SIZE)}${gbps[y][x] === null ? "" : ` at ${say(gbps[y][x], RATE)}`}, ${kind}`,
    remarkAt.get(`${y} ${x}`),
  ].filter(Boolean));
  const chart = heatmap({
    rows: labels, columns: labels, cells: links[kind][measure], lines,
    units: measure === "bytes" ? SIZE : RATE, scale: "cool", across: "receiver", down: "sender",
  });
  const mark = (cells, marker) => chart.traces.push({ x: cells.map(([, x]) => x), y: cells.map(([y]) => y), mode: "markers", marker });
  mark(slow, { symbol: "x", size: 11, color: css("red"), line: { color: css("card"), width: 1 } });
  const untimed = measure === "gbps" ? remarks.filter(([y, x]) => gbps[y][x] === null) : [];
  mark(untimed, { size: labels.length > 16 ? 3 : 7, color: css("grey") });
  return { ...chart, legend: untimed.length ? [["traffic, but no bandwidth: point at it to see why", css("grey")]] : [] };
};

// Each lane has as many rows as its bars need, and a row is one unit of the axis.
CHARTS.timeline = ({ timeline, straggler }, { isNarrow }) => {
  const [size, unit] = unitOf(timeline.duration, TIME);
  let height = 0;
  const lanes = timeline.lanes.map((lane) => ({ ...lane, top: height, bottom: (height += lane.rows + 0.6) }));
  const bars = lanes.flatMap(({ rank, top, bars: own }) => own.map(([kind, name, start, length, row]) => (
    { rank, kind, name: timeline.names[name], start: start / size, length: length / size, y: top + row + 0.8 })));
  const rowPixels = height <= 20 ? 20 : height <= 40 ? 16 : 8;
  const kinds = Object.keys(BAR_NAMES).filter((kind) => bars.some((bar) => bar.kind === kind));
  const traces = kinds.map((kind) => {
    const own = bars.filter((bar) => bar.kind === kind);
    // An outline keeps a bar narrower than a pixel in sight, and sets the host's phases apart.
    const line = kind === "host" ? { color: css("card"), width: 1 } : { color: colour(kind), width: 0.5 };
    const labels = kind === "host" && rowPixels > 8 && {
      text: own.map((bar) => plain(bar.name)), textposition: "inside", insidetextanchor: "middle", textangle: 0,
      insidetextfont: { size: 10, color: css("text") },
    };
    const [y, base, x] = ["y", "start", "length"].map((field) => own.map((bar) => bar[field]));
    return { type: "bar", orientation: "h", width: 0.9, y, base, x, marker: { color: colour(kind), line }, ...labels };
  });
  const shape = layout(56 + height * rowPixels, {
    barmode: "overlay",
    uniformtext: { mode: "hide", minsize: 7 },
    shapes: lanes.filter((_, at) => at % 2 === 0).map(({ top, bottom }) => ({
      type: "rect", layer: "below", xref: "paper", x0: 0, x1: 1, y0: top, y1: bottom, fillcolor: css("soft"), line: { width: 0 },
    })),
    xaxis: axis({ ticksuffix: ` ${unit}`, range: [0, timeline.duration / size], ...timeTicks(isNarrow) }),
    yaxis: axis({
      range: [height, 0], showgrid: false, fixedrange: true,
      tickvals: lanes.map(({ top, bottom }) => (top + bottom) / 2), ticktext: lanes.map(({ rank }) => laneLabel(rank, straggler, isNarrow)),
    }),
  });

  function describe({ x, y, reach }) {
    const gap = (bar) => Math.max(bar.start - x, x - bar.start - bar.length, 0);
    const near = bars.filter((bar) => Math.abs(bar.y - y) <= 0.5 && gap(bar) <= BAR_PIXELS * reach);
    // Only a lane's last row can hold bars that overlap. All of those are named.
    const under = near.filter((bar) => gap(bar) === 0).sort((a, b) => a.length - b.length);
    return (under.length ? under : near.sort((a, b) => gap(a) - gap(b)).slice(0, 1)).slice(0, 6)
      .flatMap((bar) => [bar.name, `${BAR_NAMES[bar.kind]}, ${say(bar.length * size, TIME)} on rank ${bar.rank}`]);
  }
  return { traces, shape, legend: kinds.map((kind) => [BAR_NAMES[kind], colour(kind)]), describe };
};
