// What works without the charts: the theme, printing, sorting, links and the reader's choices.

const root = document.documentElement;
const byId = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const COLOURS = new Map(Object.entries({
  data: "red", forward: "sky", backward: "blue", optimizer: "green", "waiting for other ranks": "orange",
  validation: "purple", test: "purple", predict: "purple", checkpoint: "yellow",
  compute: "blue", transfer: "green", wait: "orange", unmatched: "purple",
}));
const colourName = (part) => COLOURS.get(part) ?? "grey";
const printMedia = matchMedia("print");
let isPrinting = false;
let draw = () => {};

async function unpack(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

async function loadCharts() {
  if (!byId("plotly")) return "drawn";
  // A short run's page has no plotly.js of its own, and finds one only where it was written.
  if (byId("plotly").src && !window.Plotly) return "missing";
  for (const id of window.Plotly ? ["chart-code"] : ["plotly", "chart-code"]) {
    document.head.append(Object.assign(document.createElement("script"), { textContent: await unpack(id) }));
  }
  const data = JSON.parse(await unpack("chart-data"));
  draw = (within = document) => all(".chart", within).forEach((chart) => drawChart(chart, data));
  for (const chart of all(".chart")) {
    drawChart(chart, data);
    await new Promise((resume) => setTimeout(resume)); // Show this chart before starting the next.
  }
  return "drawn";
}

function setTheme(isDark) {
  root.dataset.theme = isDark ? "dark" : "light";
  draw();
}

// The browser prints the charts as they are, so they get paper's colours and width beforehand.
function setPaper() {
  const isPaper = isPrinting || printMedia.matches;
  if (isPaper === root.hasAttribute("data-paper")) return;
  root.toggleAttribute("data-paper", isPaper);
  for (const folded of all(isPaper ? "details.prints:not([open])" : "details[data-unfolded]")) {
    folded.open = folded.toggleAttribute("data-unfolded", isPaper);
  }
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
let wasDark = prefersDark.matches;
setTheme(wasDark);
prefersDark.addEventListener("change", () => {
  // Printing turns this setting to light and back, which must not undo the reader's own choice.
  if (!root.hasAttribute("data-paper") && prefersDark.matches !== wasDark) setTheme(wasDark = prefersDark.matches);
});
byId("theme").addEventListener("click", () => setTheme(root.dataset.theme !== "dark"));
addEventListener("beforeprint", () => { isPrinting = true; setPaper(); });
addEventListener("afterprint", () => { isPrinting = false; setPaper(); });
printMedia.addEventListener("change", setPaper);
setPaper();
addEventListener("resize", () => all(".chart").some((chart) => chart.layout?.width !== chart.clientWidth && chart.clientWidth) && draw());

all("[data-phase]").forEach((bar) => { bar.style.background = `var(--${colourName(bar.dataset.phase)})`; });
all(".sortable th").forEach((heading) => heading.addEventListener("click", () => sortBy(heading)));
all(".choice button").forEach((button) => button.addEventListener("click", () => {
  all("button", button.parentNode).forEach((each) => each.setAttribute("aria-pressed", each === button));
  draw(button.closest(".card"));
}));
byId("window")?.addEventListener("change", ({ target }) => {
  all(".window").forEach((each) => { each.hidden = each.dataset.window !== target.value; });
  draw(byId("profile"));
});
// In a notebook's frame, following a link would load the notebook's own address.
all("a[href^='#']").forEach((link) => link.addEventListener("click", (event) => {
  event.preventDefault();
  const target = byId(link.getAttribute("href").slice(1));
  for (let part = target; part; part = part.parentElement) if (part.matches("details")) part.open = true;
  target.scrollIntoView();
}));

loadCharts().catch((error) => {
  byId("chart-fault").textContent = `The charts could not be drawn (${error}). They need a browser from 2023 or later.`;
  return "failed";
}).then((state) => { root.dataset.charts = state; });
