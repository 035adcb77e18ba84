// The page's behaviour: unpacking, the theme, sorting, and the reader's choices.

const root = document.documentElement;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const PLOT_OPTIONS = {
  responsive: true, displaylogo: false, showTips: false, doubleClick: "reset",
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
};
let chartData = null;
let drawings = 0;

async function unpack(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

async function drawChart(chart) {
  const pressed = all(".choice [aria-pressed=true]", chart.parentNode);
  const choices = Object.fromEntries(pressed.map((button) => [button.parentNode.dataset.choice, button.value]));
  const profile = chart.closest(".window");
  const data = profile ? chartData.windows[profile.dataset.window] : chartData.steps;
  const [traces, shape] = CHARTS[chart.dataset.chart](data, choices);
  chart.style.height = `${shape.height}px`;
  await Plotly.newPlot(chart, traces, shape, PLOT_OPTIONS);
}

async function draw(within = document) {
  if (!chartData) return;
  root.dataset.charts = "drawing";
  drawings += 1;
  for (const chart of all(".chart", within)) {
    if (chart.closest("[hidden]")) continue;
    await drawChart(chart);
    await new Promise((resume) => setTimeout(resume)); // Show this chart before starting the next.
  }
  drawings -= 1;
  if (drawings === 0) root.dataset.charts = "drawn";
}

async function loadCharts() {
  if (!document.getElementById("plotly")) {
    root.dataset.charts = "drawn";
    return;
  }
  const [library, data] = await Promise.all([unpack("plotly"), unpack("chart-data")]);
  document.head.append(Object.assign(document.createElement("script"), { textContent: library }));
  chartData = JSON.parse(data);
  await draw();
}

function setTheme(isDark) {
  root.dataset.theme = isDark ? "dark" : "light";
  draw();
}

function sortBy(heading) {
  const table = heading.closest("table");
  const order = heading.getAttribute("aria-sort");
  const descending = order ? order === "ascending" : heading.classList.contains("number");
  const compare = (one, other) => {
    const [a, b] = [one, other].map((row) => row.cells[heading.cellIndex]);
    const sign = descending ? -1 : 1;
    if (!("value" in a.dataset)) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    // What was not measured goes last in either order.
    return (a.dataset.value === "") - (b.dataset.value === "") || sign * (a.dataset.value - b.dataset.value);
  };
  all("th", table).forEach((each) => each.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  table.tBodies[0].append(...[...table.tBodies[0].rows].sort(compare));
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
setTheme(prefersDark.matches);
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
document.getElementById("theme").addEventListener("click", () => setTheme(root.dataset.theme !== "dark"));

all("[data-phase]").forEach((bar) => { bar.style.background = `var(--${colourName(bar.dataset.phase)})`; });
all(".sortable th").forEach((heading) => heading.addEventListener("click", () => sortBy(heading)));
all(".choice button").forEach((button) => button.addEventListener("click", () => {
  all("button", button.parentNode).forEach((each) => each.setAttribute("aria-pressed", each === button));
  draw(button.closest(".card"));
}));
document.getElementById("window")?.addEventListener("change", ({ target }) => {
  all(".window").forEach((each) => { each.hidden = each.dataset.window !== target.value; });
  draw(document.getElementById("profile"));
});
// In a notebook's frame, following the link would load the notebook's own address.
all("nav a").forEach((link) => link.addEventListener("click", (event) => {
  event.preventDefault();
  document.querySelector(link.getAttribute("href")).scrollIntoView();
}));

loadCharts().catch((error) => {
  root.dataset.charts = "failed";
  Object.assign(document.getElementById("chart-fault"), {
    hidden: false,
    textContent: `The charts could not be drawn (${error}). They need a browser from 2023 or later.`,
  });
});
