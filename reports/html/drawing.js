// What the charts share: colours from the style sheet, units, and plotly's layout.

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const COLOURS = new Map(Object.entries({
  data: "red", forward: "sky", backward: "blue", optimizer: "green", "waiting for other ranks": "orange",
  validation: "purple", test: "purple", predict: "purple", checkpoint: "yellow",
  compute: "blue", transfer: "green", wait: "orange", unmatched: "purple",
}));
const colourName = (part) => COLOURS.get(part) ?? "grey";
const colour = (part) => css(colourName(part));
const colourScale = (name) => css(name).split(",").map((shade, at, all) => [at / (all.length - 1), shade.trim()]);

// plotly reads tags and links in its labels, and names from a trace must stay text.
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const wrapped = (text) => (text.match(/\S.{0,69}(?=\s|$)|\S{70}/g) ?? []).map(plain).join("<br>");

const largest = (values) => values.reduce((most, value) => Math.max(most, value ?? 0), 0);
const short = (value) => Number(value.toPrecision(3)).toLocaleString("en-US", { maximumSignificantDigits: 3 });

const TIME = [[1e6, "s"], [1e3, "ms"], [1, "µs"]];
const SIZE = [[1e12, "TB"], [1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]];
const RATE = [[1, "GB/s"], [1e-3, "MB/s"], [1e-6, "kB/s"]];
const unitOf = (value, units) => units.find(([size]) => value >= size) ?? units.at(-1);

function say(value, units) {
  const [size, name] = unitOf(value, units);
  return `${short(value / size)} ${name}`;
}

function axis(more) {
  return { gridcolor: css("line"), linecolor: css("line"), zeroline: false, automargin: true, ...more };
}

const titled = (text) => ({ text, standoff: 8, font: { size: 12 } });

function layout(height, more) {
  return {
    height,
    margin: { l: 8, r: 8, t: 30, b: 8 },
    paper_bgcolor: css("card"),
    plot_bgcolor: css("card"),
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: css("muted") },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal", itemdoubleclick: false },
    hoverlabel: { bgcolor: css("card"), bordercolor: css("muted"), font: { color: css("text") }, align: "left" },
    hovermode: "closest",
    modebar: { bgcolor: css("card"), color: css("grey"), activecolor: css("text") },
    ...more,
  };
}

function heatmap({ rows, columns, cells, units, scale, across, down, describe }) {
  const top = largest(cells.flat());
  const [size, unit] = unitOf(top, units);
  const trace = {
    type: "heatmap",
    x: columns,
    y: rows,
    z: cells.map((row) => row.map((value) => (value === null ? null : value / size))),
    zmin: 0,
    zmax: top / size || 1,
    hovertext: cells.map((row, y) => row.map((value, x) => (value === null ? "" : describe(y, x)))),
    hoverinfo: "text",
    hoverongaps: false,
    xgap: columns.length > 32 ? 0 : 2,
    ygap: rows.length > 32 ? 0 : 2,
    colorscale: colourScale(scale),
    colorbar: { thickness: 10, outlinewidth: 0, ticksuffix: ` ${unit}`, ypad: 0, exponentformat: "none" },
  };
  const ranks = (labels, text, most, more) => {
    const every = 2 ** Math.max(0, Math.ceil(Math.log2(labels.length / most)));
    const tickvals = labels.filter((_, at) => at % every === 0);
    const ticktext = tickvals.map((label) => label.split("-")[0]);
    return axis({ type: "category", title: titled(text), showgrid: false, ticks: "", tickvals, ticktext, ...more });
  };
  return [[trace], layout(Math.min(130 + 36 * rows.length, 400), {
    margin: { l: 8, r: 8, t: 8, b: 8 },
    showlegend: false,
    plot_bgcolor: css("soft"),
    xaxis: ranks(columns, across, columns.length > 16 ? 8 : 16, { range: [-0.5, columns.length - 0.5], tickangle: 0 }),
    yaxis: ranks(rows, down, 16, { range: [rows.length - 0.5, -0.5] }),
  })];
}
