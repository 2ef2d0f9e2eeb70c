// Line charts. One run's metrics differ by colour; several runs differ by colour, and their metrics by dash.
// The browser does the layout: marks are placed in percent, and labels are ordinary text beside them.

const DASHES = ["none", "5 3", "1.5 3"];
const SPARSE = 25; // a line with fewer points than this shows each of them, and is not smoothed

/** Round values that span low to high. */
function ticks(low, high, smallestGap = 0) {
  if (high - low <= 1e-5 * Math.abs(high)) [low, high] = [low - Math.abs(low) / 2, high + (Math.abs(high) / 2 || 1)];
  const rough = Math.max((high - low) / 4, smallestGap);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.8);
  const first = Math.floor(low / gap + 1e-6);
  return Array.from({ length: Math.ceil(high / gap - 1e-6) - first + 1 }, (_, place) => (first + place) * gap);
}

/** A centred moving average, so that the smooth line doesn't lag the raw one. */
function smooth(points, strength) {
  const reach = Math.round(points.length * strength);
  const totals = [0];
  points.forEach(([, value], place) => totals.push(totals[place] + value));
  return points.map(([step], place) => {
    const [start, end] = [Math.max(0, place - reach), Math.min(points.length, place + reach + 1)];
    return [step, (totals[end] - totals[start]) / (end - start)];
  });
}

/** The lines of a chart, and the legend that tells them apart. */
function styledLines(names, runs) {
  const several = runs.length > 1;
  const dash = (metric) => DASHES[several ? metric : 0];
  const lines = runs
    .flatMap((run) => names.map((name, m) => ({ run, name, stroke: several ? run.colour : colour(m), dash: dash(m) })))
    .filter(({ run, name }) => run.metrics[name])
    .map((line) => ({ ...line, label: several ? `${line.run.name} ${line.name}` : line.name }));
  const metrics = names.map((name, m) => {
    const style = { stroke: several ? "currentColor" : colour(m), "stroke-dasharray": dash(m) };
    return [svg("svg", { width: 16, height: 8 }, svg("path", { class: "line", d: "M0 4h16", ...style })), name];
  });
  const drawn = runs.filter((run) => several && lines.some((line) => line.run === run));
  return { lines, legend: [...drawn.map(runLabel), ...metrics].map((entry) => el("span", {}, entry)) };
}

/** A line's points between two steps. The `usual` ones set the scale and are smoothed, which a slow step would spoil. */
function visible(line, from, to) {
  const points = line.run.metrics[line.name].filter(([step]) => from <= step && step <= to);
  const usual = /^(time\/|perf\/.*per_second)/.test(line.name) ? points.filter(([step]) => !line.run.slow.has(step)) : points;
  return { ...line, points, usual: usual.length ? usual : points };
}

function marks({ name, points, usual, stroke, dash }, x, y, smoothing) {
  const trace = (path) => path.map(([step, value]) => `${x(step).toFixed(2)},${y(value).toFixed(2)}`).join(" ");
  const exact = /^(val|test)\//.test(name) || points.length < SPARSE;
  const line = trace(exact ? points : smooth(usual, smoothing));
  return [
    svg(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      !exact && svg("polyline", { class: "raw", points: trace(points), stroke }),
      svg("polyline", { class: "line", points: line, stroke, "stroke-dasharray": dash }),
    ),
    points.length < SPARSE &&
      points.map(([step, value]) => svg("circle", { cx: `${x(step)}%`, cy: `${y(value)}%`, r: 2.4, fill: stroke })),
  ];
}

/** A figure, and what draws it from `view`: the steps `from` and `to`, and the `smoothing`. All charts share one view. */
function chart(title, names, runs, view, onZoom) {
  const { lines, legend } = styledLines(names, runs);
  const x = (step) => (100 * (step - view.from)) / (view.to - view.from);
  let shown = [];
  let pressed = null;

  function stepAt(event) {
    const { left, width } = area.getBoundingClientRect();
    return view.from + (view.to - view.from) * clamp((event.clientX - left) / width, 0, 1);
  }
  function dragged(event) {
    const moved = pressed && Math.abs(event.clientX - pressed.clientX) > 12; // pixels, which a tap may slip
    return moved ? [stepAt(pressed), stepAt(event)].sort((a, b) => a - b) : null;
  }
  function point(event) {
    if (event.type === "pointerdown" && event.button === 0) {
      pressed = event;
      area.setPointerCapture(event.pointerId);
    }
    if (!shown.length) return;
    const at = stepAt(event);
    const closest = shown.map(({ points }) => nearest(points, at, ([step]) => step));
    const step = nearest(closest.map(([step]) => step), at);
    const [start, end] = dragged(event) ?? [step, step];
    area.append(fill(cursor, { style: `left: ${x(start)}%; width: ${x(end) - x(start)}%` }, []));
    const row = ([step, value], { stroke, label }) => [swatch(stroke), el("b", {}, number(value, 4)), ` ${label}, step ${step}`];
    showTip(event, plot, shown.map((line, place) => row(closest[place], line)));
  }
  function release(event) {
    const range = dragged(event);
    if (range && range[0] < range[1]) onZoom(Math.floor(range[0]), Math.ceil(range[1]));
  }

  const drawing = svg("svg", { role: "img", "aria-label": title });
  const listeners = { ...pointing(point), pointerup: release, lostpointercapture: () => (pressed = null) };
  const area = el("div", { class: "area", ...listeners }, drawing);
  const [levelAxis, stepAxis] = [el("div", { class: "levels" }), el("div", { class: "steps" })];
  const plot = el("div", { class: "plot" }, levelAxis, area, stepAxis);
  function draw() {
    shown = lines.map((line) => visible(line, view.from, view.to)).filter(({ points }) => points.length);
    const values = shown.flatMap(({ usual }) => valuesOf(usual));
    const levels = values.length ? ticks(lowest(values), highest(values)) : [];
    const y = (value) => (100 * (levels.at(-1) - value)) / (levels.at(-1) - levels[0]);
    const steps = ticks(view.from, view.to, 1).filter((step) => view.from <= step && step <= view.to);
    show(levelAxis, levels.map((level) => el("span", {}, number(level, 8))));
    show(stepAxis, steps.map((step) => el("span", { style: `left: ${x(step)}%` }, step)));
    show(
      drawing,
      levels.map((level) => svg("line", { class: "grid", x2: "100%", y1: `${y(level)}%`, y2: `${y(level)}%` })),
      shown.map((line) => marks(line, x, y, view.smoothing)),
    );
  }
  return { node: el("figure", { class: "card" }, el("h3", {}, title), plot, el("figcaption", {}, legend)), draw };
}
