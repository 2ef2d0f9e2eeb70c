// A chart's lines: how each looks, and which of its points are in view. report/series.py describes a point.

const DASHES = ["none", "5 3", "1.5 3"];
const STAGES = ["train", "val", "test"];
const PASS_RATES = {
  "train/solved_always": ["always solved", "var(--solved-3)"],
  "train/solved_mostly": ["half or more", "var(--solved-2)"],
  "train/solved_seldom": ["under half", "var(--solved-1)"],
  "train/solved_never": ["never", "var(--solved-0)"],
};

const isDrawn = ([, value]) => typeof value === "number";
const dashes = (index) => DASHES[index] ?? `${3 * index} 2 1.5 2`;

/** `of` gives the colour of the source, reward or phase that a metric is about. From `spare` on, no source or reward has one. */
function subjectColours(runs) {
  const logged = runs.flatMap((run) => Object.keys(run.metrics)).sort();
  const named = (pattern) => [...new Set(logged.map((name) => name.match(pattern)?.[1]).filter(Boolean))];
  const sets = named(/^(?:train|val|test)\/(?!rewards\/|reward_failures\/|metrics\/|losses\/|pass_at_)([^/]+)\/(?:reward|episodes)$/);
  const rewards = named(/^(?:train|val|test)\/rewards\/(.+)$/);
  function of(name) {
    const [stage, second] = name.split("/");
    if (stage === "time") return PHASES[second]?.[1];
    const set = name.split("/").length > 2 ? sets.indexOf(second) : -1;
    const reward = rewards.indexOf(name.match(/^\w+\/(?:rewards|reward_failures|pass_at_\d+)\/(.+)$/)?.[1]);
    // The first two colours are those of training and validation.
    return set >= 0 ? 2 + set : reward >= 0 ? 2 + sets.length + reward : undefined;
  }
  return { of, spare: 2 + sets.length + rewards.length };
}

/** Each metric's colour and dash. One run's metrics differ by colour. Several runs take the colours, and leave the dashes. */
function looks(names, several, { of: subjectOf, spare }) {
  const taken = new Set();
  function take(wanted, key) {
    while (taken.has(key(wanted))) wanted += 1;
    taken.add(key(wanted));
    return wanted;
  }
  if (several) {
    const wanted = (name) => (subjectOf(name) ?? 2) - 2 + DASHES.length;
    return names.map((name) => ({ stroke: "currentColor", dash: DASHES[take(wanted(name), (n) => n % DASHES.length) % DASHES.length] }));
  }
  const reserved = names.map(subjectOf).filter((subject) => subject != null);
  reserved.forEach((subject) => taken.add(subject));
  return names.map((name) => {
    const [subject, stage] = [subjectOf(name), Math.max(0, STAGES.indexOf(name.split("/")[0]))];
    if (subject == null) return { stroke: colour(take(taken.has(stage) ? spare : stage, (n) => n)), dash: DASHES[0] };
    return { stroke: colour(subject), dash: dashes(take(0, (n) => `${subject} ${n}`)) };
  });
}

/** The lines of a chart, and the legend that tells them apart. */
function styledLines(names, runs, subjects) {
  const several = runs.length > 1;
  const styles = looks(names, several, subjects);
  const lines = runs.flatMap((run) =>
    names
      .map((name, m) => ({ run, name, ...styles[m], label: name, ...(several && { stroke: run.colour, label: `${run.name} ${name}` }) }))
      .filter(({ name }) => run.metrics[name])
      .map((line) => ({ ...line, bounds: intervals(run, line.name) })),
  );
  const metrics = names.map((name, m) => {
    const style = { stroke: styles[m].stroke, "stroke-dasharray": styles[m].dash };
    return [svg("svg", { width: 16, height: 8 }, svg("path", { class: "line", d: "M0 4h16", ...style })), name];
  });
  const drawn = runs.filter((run) => several && lines.some((line) => line.run === run));
  const shaded = lines.some(({ bounds }) => bounds.size) ? [[swatch("var(--rule)"), "95% interval"]] : [];
  return { lines, legend: [...drawn.map(runLabel), ...metrics, ...shaded] };
}

/** The same for the shares of one run's prompts, which are drawn one upon another. */
function stackedLines(names, run) {
  const lines = names.map((name) => ({ run, name, label: PASS_RATES[name][0], stroke: PASS_RATES[name][1], bounds: new Map() }));
  return { lines, legend: lines.map(({ stroke, label }) => [swatch(stroke), label]) };
}

const hasInterval = (name) => /^(val|test)\/(?!rewards\/|metrics\/)([^/]+\/)?(reward|pass_at_\d+(\/.+)?)$/.test(name);

/** A validation metric's 95% interval, by step. */
function intervals(run, name) {
  const [lows, highs] = ["low", "high"].map((end) => (hasInterval(name) && run.metrics[`${name}_${end}`]?.filter(isDrawn)) || []);
  const highAt = new Map(highs);
  return new Map(lows.filter(([step]) => highAt.has(step)).map(([step, low]) => [step, [low, highAt.get(step)]]));
}

/** The stretches of points between gaps. */
function unbroken(points) {
  const stretches = [[]];
  for (const point of points) isDrawn(point) ? stretches.at(-1).push(point) : stretches.push([]);
  return stretches.filter((stretch) => stretch.length);
}

/** The part of an unbroken stretch between two steps, with a point wherever its line crosses one of them. */
function between(points, from, to) {
  function crossing(step) {
    const next = points.findIndex(([later]) => later >= step);
    if (next < 1 || points[next][0] === step) return [];
    const [[before, start], [after, end]] = points.slice(next - 1, next + 1);
    return [[step, start + ((end - start) * (step - before)) / (after - before)]];
  }
  return [...crossing(from), ...points.filter(([step]) => from <= step && step <= to), ...crossing(to)];
}

/** A line as it lies between two steps. Its `usual` stretches set the scale and are smoothed, which a rare slow step would spoil. */
function visible(line, from, to) {
  const all = line.run.metrics[line.name];
  const inView = (points) => unbroken(points).map((each) => between(each, from, to)).filter((each) => each.length);
  const stretches = inView(all);
  const rare = /^(time\/|perf\/.*per_second)/.test(line.name) ? (line.run.time?.rare ?? []) : [];
  const usual = rare.length ? inView(all.filter(([step]) => !rare.includes(step))) : [];
  const edge = (end) => inView(all.map(([step]) => [step, line.bounds.get(step)?.[end]]));
  const [lows, highs] = line.bounds.size ? [edge(0), edge(1)] : [[], []];
  const points = all.filter(([step, value]) => from <= step && step <= to && value !== "absent");
  return { ...line, points, stretches, usual: usual.length ? usual : stretches, lows, highs };
}

/** A centred moving average, so that the smooth line doesn't lag the raw one. */
function smooth(points, reach) {
  const totals = [0];
  points.forEach(([, value], place) => totals.push(totals[place] + value));
  return points.map(([step], place) => {
    const [start, end] = [Math.max(0, place - reach), Math.min(points.length, place + reach + 1)];
    return [step, (totals[end] - totals[start]) / (end - start)];
  });
}
