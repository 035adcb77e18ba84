// What the charts share. A chart is a function from its data and the reader's choices to
//   traces, shape: what plotly draws;
//   legend: [name, colour] pairs, which the page sets as text, so that they wrap and cover nothing;
//   describe: from a place under the pointer to the lines that tell what is there.

const CHARTS = {};
const PLOT_OPTIONS = {
  displaylogo: false, showTips: false, doubleClick: "reset",
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
};

function drawChart(chart, data) {
  if (!chart.clientWidth) return;
  const pressed = all(".choice [aria-pressed=true]", chart.parentNode);
  const choices = Object.fromEntries(pressed.map((button) => [button.parentNode.dataset.choice, button.value]));
  const profile = chart.closest(".window");
  const own = profile ? data.windows[profile.dataset.window] : data;
  const { traces, shape, legend = [], describe } = CHARTS[chart.dataset.chart](own, { ...choices, isNarrow: chart.clientWidth < 500 });
  chart.previousElementSibling.replaceChildren(...legend.map(([name, shade]) => {
    const entry = element("span", name);
    entry.style.setProperty("--shade", shade);
    return entry;
  }));
  if (!chart.describe) followPointer(chart);
  chart.describe = describe;
  chart.style.height = `${shape.height}px`;
  Plotly.react(chart, traces, { ...shape, width: chart.clientWidth }, PLOT_OPTIONS);
}

const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
const css = (name) => getComputedStyle(root).getPropertyValue(`--${name}`).trim();
const colour = (part) => css(colourName(part));
const colourScale = (name) => css(name).split(",").map((shade, at, shades) => [at / (shades.length - 1), shade.trim()]);

// plotly reads tags and links in its labels, and names from a trace must stay text.
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const largest = (values) => values.reduce((most, value) => Math.max(most, value ?? 0), 0);
const least = (items, measure) => items.reduce((best, item) => (measure(item) < measure(best) ? item : best), items[0]);
const twice = (values) => values.flatMap((value) => [value, value]);
const count = (value) => value.toLocaleString("en-US");
const short = (value) => value.toLocaleString("en-US", { maximumSignificantDigits: 3 });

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

// Labels at every second, fourth or eighth place, so that there are `most` at most.
function sparseTicks(labels, most) {
  const every = 2 ** Math.max(0, Math.ceil(Math.log2(labels.length / most)));
  const tickvals = [...labels.keys()].filter((at) => at % every === 0);
  return { tickvals, ticktext: tickvals.map((at) => labels[at]), tickangle: 0, showgrid: false };
}

function layout(height, more) {
  return {
    height,
    margin: { l: 8, r: 16, t: 24, b: 8 },
    paper_bgcolor: css("card"),
    plot_bgcolor: css("card"),
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: css("muted") },
    showlegend: false,
    hovermode: false,
    uirevision: "keeps the reader's zoom",
    modebar: { bgcolor: css("card"), color: css("grey"), activecolor: css("text") },
    ...more,
  };
}
