// A chart of lines by step. A pointer or the arrow keys pick a point, and a click or Enter opens it.

const PLOT = { width: 380, height: 170, left: 46, right: 368, top: 10, bottom: 148 };
const cursors = new Map(); // by chart, so that a new step does not move the keyboard's place

/** Return about `count` round numbers that lie between two others. */
function ticks(low, high, count, smallest = 0) {
  const rough = Math.max((high - low) / count, smallest);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.8);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

function scales(lines) {
  const steps = lines.flatMap((line) => line.steps);
  const values = lines.flatMap((line) => [line.values, (line.band ?? []).map((x) => x.slice(1))].flat(2));
  const [first, last] = [Math.min(...steps), Math.max(...steps)];
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const margin = (most - least) * 0.06 || Math.abs(most) * 0.1 || 1;
  const [low, high] = [least - margin, most + margin];
  const across = (step) => (last > first ? (step - first) / (last - first) : 0.5);
  return {
    x: (step) => PLOT.left + across(step) * (PLOT.right - PLOT.left),
    y: (value) => PLOT.bottom - ((value - low) / (high - low)) * (PLOT.bottom - PLOT.top),
    stepTicks: ticks(first, last, 5, 1),
    valueTicks: ticks(low, high, 4),
  };
}

function drawnLine({ steps, values, band = [], colour }, { x, y }) {
  const path = (points) => `M${points.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join("L")}`;
  const points = steps.map((step, index) => [step, values[index]]);
  const outline = [...band.map(([step, low]) => [step, low]), ...band.map(([step, , high]) => [step, high]).reverse()];
  return h("g",
    band.length > 1 && h("path.band", { d: path(outline), fill: colour }),
    h("path.curve", { d: path(points), stroke: colour }),
    points.length < 16 && points.map(([step, value]) => h("circle", { cx: x(step), cy: y(value), r: 2.5, fill: colour })));
}

/** Each line has steps, values, a colour and a label, and `target(index)` may give a point's URL. */
function chart(title, lines) {
  const scale = scales(lines);
  const { x, y } = scale;
  const ring = h("circle.ring", { r: 5 });
  const readout = h("span.readout", { "aria-live": "off" });
  const svg = h("svg", { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, tabindex: 0, role: "application", "data-key": title },
    scale.valueTicks.map((value) => [
      h("line.grid", { x1: PLOT.left, x2: PLOT.right, y1: y(value), y2: y(value) }),
      h("text", { x: PLOT.left - 6, y: y(value) + 4, "text-anchor": "end" }, formatted(value)),
    ]),
    scale.stepTicks.map((step) => h("text", { x: x(step), y: PLOT.height - 5, "text-anchor": "middle" }, formatted(step))),
    lines.map((line) => drawnLine(line, scale)),
    ring);
  svg.setAttribute("aria-label", `${title}. The arrow keys choose a step, and Enter opens its samples.`);

  let picked;
  const pick = (number, index) => {
    const line = lines[(number + lines.length) % lines.length];
    picked = { number: lines.indexOf(line), index: Math.max(0, Math.min(index, line.steps.length - 1)) };
    const [step, value] = [line.steps[picked.index], line.values[picked.index]];
    ring.setAttribute("cx", x(step));
    ring.setAttribute("cy", y(value));
    ring.setAttribute("stroke", line.colour);
    const when = line.span > 1 ? `mean up to step ${step}` : `step ${step}`;
    readout.replaceChildren(h("span", lines.length > 1 && dot(line.colour), h("b", formatted(value)), ` ${when}`));
    svg.classList.toggle("leads", Boolean(line.target?.(picked.index)));
  };
  const pickNearest = (event) => {
    const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const points = lines.flatMap((line, number) => line.steps.map((step, index) => {
      const distance = Math.abs(x(step) - pointer.x) + Math.abs(y(line.values[index]) - pointer.y) / 200;
      return { number, index, distance };
    }));
    const nearest = points.reduce((a, b) => (b.distance < a.distance ? b : a));
    pick(nearest.number, nearest.index);
  };
  const open = () => {
    const target = lines[picked.number].target?.(picked.index);
    if (target) location.hash = target;
  };
  const rest = () => {
    cursors.delete(title);
    pick(0, Infinity);
  };

  svg.addEventListener("pointermove", pickNearest);
  svg.addEventListener("pointerleave", rest);
  svg.addEventListener("click", (event) => {
    pickNearest(event);
    open();
  });
  svg.addEventListener("keydown", (event) => {
    const { number, index } = picked;
    const moves = {
      ArrowLeft: [number, index - 1], ArrowRight: [number, index + 1], Home: [number, 0], End: [number, Infinity],
      ...(lines.length > 1 && { ArrowUp: [number - 1, index], ArrowDown: [number + 1, index] }),
    };
    if (event.key === "Enter") open();
    if (!moves[event.key] || event.altKey || event.metaKey) return;
    event.preventDefault();
    readout.setAttribute("aria-live", "polite");
    pick(...moves[event.key]);
    cursors.set(title, [picked.number, picked.index]);
  });
  pick(...(cursors.get(title) ?? [0, Infinity]));
  const legend = lines.length > 1 && h("p.legend", lines.map((line) => h("span", dot(line.colour), line.label)));
  return h("figure", h("figcaption", h("span.title", title), readout), svg, legend);
}
