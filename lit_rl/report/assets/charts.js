// Charts. The browser does the layout: marks are placed in percent, and labels are ordinary text beside them.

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

/** A stretch with the lowest and the highest value of each point that stands for several steps. */
const extremes = (points) => points.flatMap(([step, value, low, high]) => (low == null ? [[step, value]] : [[step, low], [step, high]]));
const trace = (points, x, y) => points.map(([step, value]) => `${x(step).toFixed(2)},${y(value).toFixed(2)}`).join(" ");
const stretched = (...shapes) => svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, shapes);

function marks({ name, points, stretches, usual, lows, highs, bounds, stroke, dash }, x, y, smoothing) {
  const sparse = points.length < SPARSE;
  const exact = sparse || /^(val|test)\//.test(name);
  const drawn = exact ? stretches : usual.map((each) => smooth(each, Math.round(points.length * smoothing)));
  const dots = sparse ? points.filter(isDrawn) : stretches.filter((each) => each.length === 1).flat();
  const at = (step) => ({ x1: `${x(step)}%`, x2: `${x(step)}%` });
  const whisker = (step, [low, high]) => svg("line", { class: "whisker", ...at(step), y1: `${y(low)}%`, y2: `${y(high)}%`, stroke });
  return [
    stretched(
      lows.map((low, n) => svg("polygon", { class: "band", points: trace([...low, ...[...highs[n]].reverse()], x, y), fill: stroke })),
      !exact && stretches.map((each) => svg("polyline", { class: "raw", points: trace(extremes(each), x, y), stroke })),
      drawn.map((each) => svg("polyline", { class: "line", points: trace(each, x, y), stroke, "stroke-dasharray": dash })),
    ),
    dots.map(([step]) => bounds.has(step) && whisker(step, bounds.get(step))),
    dots.map(([step, value]) => svg("circle", { cx: `${x(step)}%`, cy: `${y(value)}%`, r: 2.4, fill: stroke })),
    points.map((point) => !isDrawn(point) && svg("text", { class: "not-finite", x: `${x(point[0])}%`, y: 8, fill: stroke }, "×")),
  ];
}

/** Shares as areas, each upon the one before. They are logged together, and so have the same stretches. */
function layers(lines, x, y, smoothing) {
  const reach = lines[0].points.length < SPARSE ? 0 : Math.round(lines[0].points.length * smoothing);
  const widened = (points) => (points.length > 1 ? points : [-0.5, 0.5].map((side) => [points[0][0] + side, points[0][1]]));
  return lines[0].stretches.map((_, n) => {
    let floor = [];
    return lines.map(({ stretches, stroke }) => {
      const top = widened(smooth(stretches[n], reach)).map(([step, share], place) => [step, share + (floor[place]?.[1] ?? 0)]);
      const bottom = floor.length ? floor : top.map(([step]) => [step, 0]);
      floor = top;
      return stretched(svg("polygon", { class: "layer", points: trace([...top, ...bottom.reverse()], x, y), fill: stroke }));
    });
  });
}

/** A tooltip's row about a point of a line. */
function reading([step, value, low, high, first, last], { stroke, label, bounds }) {
  const span = (ends) => ends.map((end) => number(end, 4)).join(" to ");
  const when = low == null ? `step ${step}` : `the mean of steps ${first} to ${last}, which range from ${span([low, high])}`;
  return [swatch(stroke), el("b", {}, number(value, 4)), ` ${label}, ${when}`, bounds.has(step) && ` (95%: ${span(bounds.get(step))})`];
}

/** A figure, and what draws it from `view`: the steps `from` and `to`, and the `smoothing`. All charts share one view. */
function chart({ title, of, lines, legend, stacked, failures = [] }, view, onZoom) {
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
    // A line that only passes through the view is read at the nearest of its points outside.
    const closest = shown.map(({ points, run, name }) => nearest(points.length ? points : run.metrics[name], at, ([step]) => step));
    const step = clamp(nearest(closest.map(([step]) => step), at), view.from, view.to);
    const [start, end] = dragged(event) ?? [step, step];
    area.append(fill(cursor, { style: `left: ${x(start)}%; width: ${x(end) - x(start)}%` }, []));
    const near = (first, last) => (first <= step && step <= last) || Math.abs(x(first) - x(at)) < 1;
    const failed = failures.filter(({ first, last }) => near(first, last)).slice(0, 4);
    showTip(event, plot, [
      ...shown.map((line, place) => reading(closest[place], line)),
      ...failed.map(({ first, last, count, stroke }) => [swatch(stroke), el("b", {}, count), ` failed at ${stepRange(first, last)}`]),
    ]);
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
    shown = lines.map((line) => visible(line, view.from, view.to)).filter(({ points, stretches }) => points.length + stretches.length);
    const values = stacked ? [0, 1] : shown.flatMap(({ usual, lows, highs }) => valuesOf(extremes([...usual, ...lows, ...highs].flat())));
    const levels = stacked ? [0, 0.5, 1] : values.length ? ticks(lowest(values), highest(values)) : [];
    const y = (value) => (100 * (levels.at(-1) - value)) / (levels.at(-1) - levels[0]);
    const steps = ticks(view.from, view.to, 1).filter((step) => view.from <= step && step <= view.to);
    show(levelAxis, levels.map((level) => el("span", {}, stacked ? percent(level) : number(level, 8))));
    show(stepAxis, steps.map((step) => el("span", { style: `left: ${x(step)}%` }, step)));
    show(
      drawing,
      levels.map((level) => svg("line", { class: "grid", x2: "100%", y1: `${y(level)}%`, y2: `${y(level)}%` })),
      stacked ? shown.length > 0 && layers(shown, x, y, view.smoothing) : shown.map((line) => marks(line, x, y, view.smoothing)),
      failures
        .filter(({ first, last }) => view.from <= last && first <= view.to)
        .map(({ first, stroke }) => svg("text", { class: "failed", x: `${clamp(x(first), 0, 100)}%`, y: "100%", fill: stroke }, "▲")),
    );
  }
  const keys = [
    lines.some(({ run, name }) => run.metrics[name].some((point) => !isDrawn(point) && point[1] !== "absent")) && "× not finite",
    failures.length > 0 && el("span", { class: "bad" }, "▲ episodes failed"),
  ];
  const caption = el("figcaption", {}, [...legend, ...keys.filter(Boolean)].map((entry) => el("span", {}, entry)));
  return { node: el("figure", { class: "card" }, el("h3", {}, title, of && `: ${of}`), plot, caption), draw };
}
