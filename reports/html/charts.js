// Each chart is a function from its data, and the reader's choices, to plotly's traces and layout.

const MARKS = {
  stall: ["x", "critical"], alert: ["triangle-up", "warning"], profile: ["square", "text"],
  validation: ["diamond", "purple"], checkpoint: ["circle", "yellow"], section: ["square", "green"],
};
const PHASE_ORDER = ["data", "forward", "backward", "optimizer", "other"];
const PART_NAMES = { unmatched: "unmatched communication", host: "phase of the step" };
const ranksNamed = (label) => (label === "others" ? "other ranks" : `${label.includes("-") ? "ranks" : "rank"} ${label}`);

function stepsChart(steps, { range }) {
  const top = range === "all" ? 1.05 * largest(steps.slowest) : steps.top;
  const [size, unit] = unitOf(top * 1e6, TIME);
  const scaled = (seconds) => (seconds * 1e6) / size;
  const edges = [steps.first, ...steps.last];
  const x = steps.last.flatMap((last, at) => [edges[at], last]);
  const level = (values) => values.flatMap((value) => [scaled(value), scaled(value)]);
  const place = (name) => (PHASE_ORDER.indexOf(name) + 1 || 99);
  const phases = Object.entries(steps.phases).filter(([, times]) => largest(times) > 0);
  phases.sort(([one], [other]) => place(one) - place(other));

  const traces = (phases.length ? phases : [["step", steps.mean]]).map(([name, times]) => ({
    x, y: level(times), name: plain(name), stackgroup: "step", mode: "none", fillcolor: colour(name), hoverinfo: "skip",
  }));
  const told = steps.last.map((last, at) => [
    `<b>steps ${edges[at].toLocaleString("en-US")} to ${last.toLocaleString("en-US")}</b>`,
    `mean ${say(steps.mean[at] * 1e6, TIME)}, slowest ${say(steps.slowest[at] * 1e6, TIME)}`,
    ...phases.map(([name, times]) => `${plain(name)} ${say(times[at] * 1e6, TIME)}`),
  ].join("<br>"));
  if (steps.slowest.some((slowest, at) => slowest > 1.01 * steps.mean[at])) {
    traces.push({ x, y: level(steps.slowest), name: "slowest step", mode: "lines", hoverinfo: "skip", line: { color: css("muted"), width: 1 } });
  }
  traces.push({
    x: steps.last.map((last, at) => (edges[at] + last) / 2), y: steps.mean.map((mean) => scaled(Math.min(mean, 0.98 * top))),
    mode: "markers", marker: { opacity: 0, color: css("muted") }, hovertext: told, hoverinfo: "text", showlegend: false,
  });

  const kinds = Object.keys(MARKS).filter((kind) => steps.marks[kind].length);
  const shapes = [];
  for (const kind of kinds) {
    const marks = steps.marks[kind];
    const [symbol, shade] = MARKS[kind];
    traces.push({
      x: marks.map(([first, last]) => (first + last) / 2), y: marks.map(() => kind), yaxis: "y2", name: kind,
      mode: "markers", marker: { symbol, size: marks.length > 40 ? 6 : 9, color: css(shade) }, showlegend: false, cliponaxis: false,
      hovertext: marks.map(([first, , text]) => `<b>step ${first.toLocaleString("en-US")}</b><br>${wrapped(text)}`), hoverinfo: "text",
    });
    if (marks.length > 20 || !["stall", "profile"].includes(kind)) continue;
    for (const [x0, x1] of marks) {
      const shape = kind === "stall"
        ? { type: "line", line: { color: css("text"), width: 1.5, dash: "dot" } }
        : { type: "rect", fillcolor: css("text"), opacity: 0.13, line: { width: 0 } };
      shapes.push({ ...shape, x0, x1, yref: "y domain", y0: 0, y1: 1 });
    }
  }
  const strip = 18 * kinds.length;
  const share = strip / (230 + strip);
  const end = Math.max(edges.at(-1), ...kinds.map((kind) => steps.marks[kind].at(-1)[1]));
  return [traces, layout(310 + strip, {
    shapes,
    hoverdistance: 200,
    xaxis: axis({ title: titled("step"), showgrid: false, range: [edges[0], end], tickformat: ",d", ...(end - edges[0] < 12 && { dtick: 1 }) }),
    yaxis: axis({ ticksuffix: ` ${unit} `, range: [0, scaled(top)], domain: [0, strip ? 0.97 - share : 1], fixedrange: true }),
    yaxis2: axis({ type: "category", ticksuffix: " ", domain: [1 - (share || 0.01), 1], range: [kinds.length - 0.5, -0.5], dtick: 1, fixedrange: true, visible: strip > 0 }),
  })];
}

function ranksChart({ ranks, straggler }) {
  const parts = Object.entries(ranks.parts);
  const totals = ranks.rank.map((_, at) => parts.reduce((sum, [, times]) => sum + times[at], 0));
  const [size, unit] = unitOf(largest(totals), TIME);
  const hovertext = ranks.rank.map((rank, at) =>
    [`<b>rank ${rank}</b>`, ...parts.map(([name, times]) => `${name} ${say(times[at], TIME)}`)].join("<br>"));
  const time = axis({ ticksuffix: ` ${unit} `, rangemode: "tozero", fixedrange: true });
  const common = (name) => ({ name: PART_NAMES[name] ?? name, hovertext, hoverinfo: "text" });

  if (ranks.rank.length <= 32) {
    const y = ranks.rank.map((rank) => laneLabel(rank, straggler));
    const traces = parts.map(([name, times]) => ({
      ...common(name), type: "bar", orientation: "h", y, x: times.map((each) => each / size),
      marker: { color: colour(name), line: { color: css("card"), width: 1 } },
    }));
    const yaxis = axis({ type: "category", autorange: "reversed", dtick: 1, showgrid: false, fixedrange: true });
    return [traces, layout(64 + y.length * (y.length > 8 ? 18 : 28), { barmode: "stack", bargap: 0.25, xaxis: time, yaxis })];
  }
  // Too many for a row each: one column for each rank, drawn as areas, which stay quick.
  const x = ranks.rank.flatMap((rank) => [rank - 0.5, rank + 0.5]);
  const twice = (values) => values.flatMap((value) => [value, value]);
  const traces = parts.map(([name, times]) => ({
    ...common(name), hovertext: twice(hovertext), x, y: twice(times.map((each) => each / size)),
    stackgroup: "time", mode: "lines", line: { width: 0 }, fillcolor: colour(name),
  }));
  const annotations = straggler === null ? [] : [{
    x: straggler, y: totals[ranks.rank.indexOf(straggler)] / size, ax: 0, ay: -22, text: `<b>rank ${straggler}</b>`,
    font: { color: css("critical") }, arrowcolor: css("critical"), arrowhead: 2, arrowwidth: 1.5,
  }];
  const yaxis = { ...time, range: [0, (1.18 * largest(totals)) / size] };
  return [traces, layout(300, { annotations, yaxis, xaxis: axis({ title: titled("rank (drag to zoom)"), showgrid: false, tickformat: "d" }) })];
}

function laneLabel(rank, straggler) {
  return rank === straggler ? `<span style="color:${css("critical")}"><b>straggler: rank ${rank}</b></span> ` : `rank ${rank} `;
}

function waitsChart({ waits }) {
  const { rows, columns, cells } = waits;
  const describe = (y, x) => `${ranksNamed(columns[x])} waited ${say(cells[y][x], TIME)} for ${ranksNamed(rows[y])}`;
  return heatmap({ rows, columns, cells, describe, units: TIME, scale: "heat", across: "rank that waited", down: "rank that was late" });
}

function linksChart({ links }, { measure, kind = Object.keys(links)[0] }) {
  const matrix = links[kind];
  const { labels } = matrix;
  const describe = (y, x) => `<b>${ranksNamed(labels[y])} to ${ranksNamed(labels[x])}</b><br>${say(matrix.bytes[y][x], SIZE)}`
    + `${matrix.gbps[y][x] === null ? "" : ` at ${say(matrix.gbps[y][x], RATE)}`}, ${kind}`;
  const [traces, shape] = heatmap({
    rows: labels, columns: labels, cells: matrix[measure], describe,
    units: measure === "bytes" ? SIZE : RATE, scale: "cool", across: "receiver", down: "sender",
  });
  traces.push({
    x: matrix.slow.map(([, x]) => labels[x]), y: matrix.slow.map(([y]) => labels[y]), mode: "markers", hoverinfo: "skip",
    marker: { symbol: "x", size: 11, color: css("red"), line: { color: css("card"), width: 1 } },
  });
  return [traces, shape];
}

function timelineChart({ timeline, straggler }) {
  const { lanes, names } = timeline;
  const [size, unit] = unitOf(timeline.duration, TIME);
  const hasHost = lanes.some((lane) => lane.bars.some(([kind]) => kind === "host"));
  const rows = hasHost ? ["host", "compute", "communication"] : ["compute", "communication"];
  const thickness = 0.84 / rows.length;
  const rowHeight = lanes.length <= 4 ? 20 : lanes.length <= 8 ? 16 : 8;
  const traces = ["host", "compute", "wait", "unmatched", "transfer"].map((kind) => {
    const bars = lanes.flatMap((lane, y) => lane.bars.filter((bar) => bar[0] === kind).map((bar) => [y, ...bar.slice(1)]));
    const row = rows.includes(kind) ? rows.indexOf(kind) : rows.length - 1;
    // An outline keeps a bar narrower than a pixel in sight, and sets the host's phases apart.
    const line = kind === "host" ? { color: css("card"), width: 1 } : { color: colour(kind), width: 0.5 };
    const labels = kind === "host" && rowHeight > 8 && {
      text: bars.map(([, name]) => plain(names[name])), textposition: "inside", insidetextanchor: "middle", textangle: 0,
      insidetextfont: { size: 10, color: css("text") },
    };
    return {
      type: "bar", orientation: "h", name: PART_NAMES[kind] ?? kind, width: 0.95 * thickness,
      y: bars.map(([y]) => y + (row + 0.5) * thickness - 0.42),
      base: bars.map(([, , start]) => start / size),
      x: bars.map(([, , , length]) => length / size),
      hovertext: bars.map(([y, name, , length]) => `<b>${wrapped(names[name])}</b><br>${kind}, ${say(length, TIME)} on rank ${lanes[y].rank}`),
      hoverinfo: "text",
      marker: { color: colour(kind), line },
      ...labels,
    };
  }).filter((trace) => trace.x.length);
  const shapes = lanes.flatMap((_, y) => (y % 2 ? [] : [{
    type: "rect", layer: "below", xref: "paper", x0: 0, x1: 1, y0: y - 0.5, y1: y + 0.5, fillcolor: css("soft"), line: { width: 0 },
  }]));
  return [traces, layout(66 + (lanes.length * rowHeight) / thickness, {
    barmode: "overlay",
    uniformtext: { mode: "hide", minsize: 7 },
    shapes,
    xaxis: axis({ ticksuffix: ` ${unit}`, range: [0, timeline.duration / size] }),
    yaxis: axis({
      range: [lanes.length - 0.5, -0.5], showgrid: false, fixedrange: true,
      tickvals: lanes.map((_, y) => y), ticktext: lanes.map((lane) => laneLabel(lane.rank, straggler)),
    }),
  })];
}

const CHARTS = { steps: stepsChart, ranks: ranksChart, waits: waitsChart, links: linksChart, timeline: timelineChart };
