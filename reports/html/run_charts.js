// The charts of the whole run: step time, throughput and memory.

const MARKS = {
  stall: ["x", "critical"], alert: ["triangle-up", "warning"], profile: ["square", "text"],
  validation: ["diamond", "purple"], checkpoint: ["circle", "yellow"], section: ["square", "green"],
};
const PHASE_ORDER = ["data", "forward", "backward", "optimizer", "other"];
const LINE_COLOURS = ["blue", "orange", "green", "purple", "red", "sky", "yellow", "text"];
const ELAPSED = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
const PEAK_PIXELS = 3;
const MARK_PIXELS = 8;

// Step n lies around n on the axis, so what follows it begins half a step later.
CHARTS.steps = ({ steps }, { range }) => {
  const top = range === "all" ? 1.05 * largest(steps.slowest) : steps.top;
  const [size, unit] = unitOf(top * 1e6, TIME);
  const scaled = (seconds) => (seconds * 1e6) / size;
  const edges = [steps.first, ...steps.last].map((step) => step + 0.5);
  const x = twice(edges).slice(1, -1);
  const level = (values) => twice(values.map(scaled));
  const place = (name) => (PHASE_ORDER.indexOf(name) + 1 || 99);
  const phases = Object.entries(steps.phases).filter(([, times]) => largest(times) > 0);
  phases.sort(([one], [other]) => place(one) - place(other));

  const areas = phases.length ? phases : [["step", steps.mean]];
  const legend = areas.map(([name]) => [name, colour(name)]);
  const traces = areas.map(([name, times]) => ({ x, y: level(times), stackgroup: "step", mode: "none", fillcolor: colour(name) }));
  // A peak among many steps is narrower than a pixel, and only a line shows it.
  traces.push({ x, y: level(steps.slowest), mode: "lines", line: { color: css("muted"), width: 0.8, simplify: false } });
  if (steps.slowest.some((slowest, at) => slowest > 1.01 * steps.mean[at])) legend.push(["slowest step (the line)", css("muted")]);

  const kinds = Object.keys(MARKS).filter((kind) => steps.marks[kind].length);
  const shapes = [];
  kinds.forEach((kind, row) => {
    const marks = steps.marks[kind];
    const [symbol, shade] = MARKS[kind];
    traces.push({
      x: marks.map(middleOf), y: marks.map(() => row), yaxis: "y2", mode: "markers", cliponaxis: false,
      marker: { symbol, size: marks.length > 40 ? 6 : 9, color: css(shade) },
    });
    if (marks.length > 20 || !["stall", "profile"].includes(kind)) return;
    const shape = kind === "stall"
      ? { type: "line", line: { color: css("text"), width: 1.5, dash: "dot" } }
      : { type: "rect", fillcolor: css("text"), opacity: 0.13, line: { width: 0 } };
    shapes.push(...marks.map(([x0, x1]) => ({ ...shape, x0, x1, yref: "y domain", y0: 0, y1: 1 })));
  });
  const strip = 18 * kinds.length;
  const share = strip / (230 + strip);
  const ends = [edges[0], edges.at(-1), ...kinds.flatMap((kind) => steps.marks[kind].map(middleOf))];
  const [start, end] = [Math.min(...ends), Math.max(...ends)];
  const shape = layout(300 + strip, {
    shapes,
    xaxis: axis({ title: titled("step"), showgrid: false, range: [start, end], tickformat: ",d", ...(end - start < 12 && { dtick: 1 }) }),
    yaxis: axis({ ticksuffix: ` ${unit} `, range: [0, scaled(top)], domain: [0, strip ? 0.97 - share : 1], fixedrange: true }),
    yaxis2: axis({
      domain: [1 - (share || 0.01), 1], range: [kinds.length - 0.5, -0.5], fixedrange: true, visible: strip > 0,
      tickvals: [...kinds.keys()], ticktext: kinds.map((kind) => `${kind} `),
    }),
  });

  function describe({ x: at, y, reach, isStrip }) {
    const near = (kind, pixels) => (steps.marks[kind] ?? []).filter((mark) => Math.abs(middleOf(mark) - at) <= pixels * reach);
    if (isStrip) return least(near(kinds[Math.round(y)], MARK_PIXELS), (mark) => Math.abs(middleOf(mark) - at))?.slice(2);
    const isNear = (index) => Math.abs((edges[index] + edges[index + 1]) / 2 - at) <= PEAK_PIXELS * reach;
    const peaks = [...steps.last.keys()].filter((index) => steps.slowest[index] > steps.top && isNear(index));
    const index = least(peaks, (each) => -steps.slowest[each]) ?? edges.findIndex((edge) => edge > at) - 1;
    if (index < 0) return near("stall", MARK_PIXELS).at(-1)?.slice(2);
    const stalls = steps.marks.stall.filter(([step]) => step > edges[index] && step < edges[index + 1]);
    return [...stretchLines(steps, index, phases), ...stalls.map(([, , where, what]) => `${where}: ${what}`)];
  }
  return { traces, shape, legend, describe };
};

const middleOf = ([from, to]) => (from + to) / 2;

function stretchLines(steps, index, phases) {
  const [first, last] = [(steps.last[index - 1] ?? steps.first) + 1, steps.last[index]];
  const time = (times) => say(times[index] * 1e6, TIME);
  const isOne = first >= last;
  return [
    isOne ? `step ${count(last)}` : `steps ${count(first)} to ${count(last)}`,
    isOne ? `took ${time(steps.mean)}` : `mean ${time(steps.mean)}, slowest ${time(steps.slowest)}`,
    ...phases.map(([name, times]) => `${name} ${time(times)}`),
  ];
}

// `lines` are [name, values] pairs, and `band` is the lowest and the highest values of a crowd.
function overTime({ seconds, steps }, { lines, band, units, suffix }) {
  const [tick, tickName] = unitOf(seconds.at(-1) / 2, ELAPSED);
  const top = largest([...lines.flatMap(([, values]) => values), ...(band?.[1] ?? [])]);
  const [size, unit] = unitOf(top, units);
  const x = seconds.map((each) => each / tick);
  const line = (values, more) => ({ x, y: values.map((value) => (value === null ? null : value / size)), mode: "lines", ...more });
  const legend = lines.map(([name], at) => [name, css(LINE_COLOURS[at])]);
  const traces = lines.map(([, values], at) => line(values, { line: { color: legend[at][1], width: 2 } }));
  if (band) {
    const edge = { line: { width: 0 }, connectgaps: true };
    traces.unshift(line(band[0], edge), line(band[1], { ...edge, fill: "tonexty", fillcolor: css("line") }));
    legend.push(["all ranks", css("line")]);
  }
  const shape = layout(240, {
    xaxis: axis({ title: titled("time since the run began"), ticksuffix: ` ${tickName}`, showgrid: false, range: [0, x.at(-1)] }),
    yaxis: axis({ ticksuffix: `${unit} `, range: [0, (1.1 * top) / size || 1], fixedrange: true }),
  });

  function describe(place) {
    const at = least([...x.keys()], (index) => Math.abs(x[index] - place.x));
    const told = (value) => `${short(value / unitOf(value, units)[0])}${unitOf(value, units)[1]}${suffix}`;
    const known = lines.filter(([, values]) => values[at] !== null).sort(([, a], [, b]) => b[at] - a[at]);
    return [
      `step ${count(steps[at])}, after ${say(seconds[at], ELAPSED)}`,
      ...known.map(([name, values]) => `${name}: ${told(values[at])}`),
      ...(band && band[0][at] !== null ? [`all ranks: ${told(band[0][at])} to ${told(band[1][at])}`] : []),
    ];
  }
  return { traces, shape, legend, describe };
}

CHARTS.throughput = ({ usage }, { counted = Object.keys(usage.rates)[0] }) => overTime(usage, {
  lines: [[counted, usage.rates[counted]]], units: [[1e9, "G"], [1e6, "M"], [1e3, "k"], [1, ""]], suffix: " a second",
});

CHARTS.memory = ({ usage }, { kind = Object.keys(usage.memory)[0] }) => overTime(usage, {
  ...usage.memory[kind], units: [[1e3, " GB"], [1, " MB"]], suffix: "",
});
