// Tells what is under the pointer. plotly's own hover takes the nearest point, which among areas
// and overlapping bars is often another thing, and its handling of touch stops the page's scrolling.

const tip = document.body.appendChild(Object.assign(element("div"), { id: "tip", role: "tooltip", hidden: true }));
const hideTip = () => { tip.hidden = true; };
const LEAST_SWIPE = 30;
addEventListener("scroll", hideTip);

// In the axes' units. `reach` is the width of one pixel.
function placeOf(chart, { clientX, clientY }) {
  for (const area of all(".nsewdrag", chart)) {
    const box = area.getBoundingClientRect();
    if (clientX < box.left || clientX > box.right || clientY < box.top || clientY > box.bottom) continue;
    const isStrip = area.dataset.subplot !== "xy";
    const [left, right] = chart.layout.xaxis.range;
    const [low, high] = chart.layout[isStrip ? "yaxis2" : "yaxis"].range;
    const reach = (right - left) / box.width;
    return { x: left + (clientX - box.left) * reach, y: high + ((clientY - box.top) / box.height) * (low - high), reach, isStrip };
  }
  return null;
}

function showTip(chart, event) {
  const place = placeOf(chart, event);
  const lines = (place && chart.describe(place)) ?? [];
  tip.replaceChildren(...lines.map((line) => element("div", line)));
  tip.hidden = !lines.length;
  const beside = (at, size, room) => Math.max(4, at + 14 + size < room ? at + 14 : at - 14 - size);
  tip.style.left = `${beside(event.clientX, tip.offsetWidth, root.clientWidth)}px`;
  tip.style.top = `${beside(event.clientY, tip.offsetHeight, innerHeight)}px`;
}

// A finger scrolls the page up and down, zooms with a swipe across, and taps in place of hovering.
function followPointer(chart) {
  let touched = null;
  chart.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  chart.addEventListener("pointermove", (event) => showTip(chart, event));
  chart.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && hideTip());
  chart.addEventListener("pointerdown", (event) => { touched = event.pointerType === "touch" && placeOf(chart, event); });
  chart.addEventListener("pointerup", (event) => {
    const lifted = touched && placeOf(chart, event);
    if (!lifted) return;
    if (Math.abs(lifted.x - touched.x) < LEAST_SWIPE * lifted.reach || chart.layout.xaxis.fixedrange) return showTip(chart, event);
    hideTip();
    Plotly.relayout(chart, { "xaxis.range": [touched.x, lifted.x].sort((a, b) => a - b) });
  });
}
