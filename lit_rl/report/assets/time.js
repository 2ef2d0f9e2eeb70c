// Where the time went. Slow steps, such as those that compile, are counted apart from the usual ones.

// Each with its label and its colour, which is not that of the first two runs.
const PHASES = {
  sync: ["sending weights", 7],
  sample: ["sampling", 2],
  wait: ["waiting", 6],
  reward: ["rewards", 4],
  score: ["scoring", 5],
  update: ["updates", 3],
};

/** The steps that took over twice the median of their neighbours. Steps that grow longer over a run are not slow. */
function slowSteps(points = []) {
  const around = (place) => valuesOf(points.slice(Math.max(0, place - 5), place + 6)).sort((a, b) => a - b);
  const median = (sorted) => sorted[(sorted.length - 1) >> 1];
  return new Set(points.filter(([, seconds], place) => seconds > 2 * median(around(place))).map(([step]) => step));
}

/** A metric's values at the slow steps, or at the usual ones. */
const during = (run, slow, name) => valuesOf(run.metrics[name]?.filter(([step]) => run.slow.has(step) === slow));

/** The mean of those steps by phase, as a bar that is full at `longest` seconds. */
function phaseBar(run, slow, longest) {
  const steps = during(run, slow, "time/step");
  const parts = Object.entries(PHASES)
    .map(([name, [label, hue]]) => [label, sum(during(run, slow, `time/${name}`)) / steps.length, colour(hue)])
    .filter(([, seconds]) => seconds > 0);
  parts.push(["the rest", Math.max(0, mean(steps) - sum(parts.map(([, seconds]) => seconds))), "var(--faint)"]);
  const bars = parts.map(([, seconds, paint]) => el("i", { style: `width: ${(100 * seconds) / longest}%; background: ${paint}` }));
  const legend = parts.map(([label, seconds, paint]) =>
    el("span", {}, swatch(paint), `${label} ${duration(seconds)} (${percent(seconds / mean(steps))})`),
  );
  return [el("div", { class: "bar" }, bars), el("div", { class: "legend" }, legend)];
}

function timeCard(run, longest) {
  const usual = (name) => during(run, false, name);
  const all = (name) => valuesOf(run.metrics[name]);
  // Weighted by its seconds, a rate's mean is the total over the total.
  function rate(name, time) {
    const seconds = new Map(run.metrics[time]);
    const points = run.metrics[name].filter(([step]) => !run.slow.has(step));
    return sum(points.map(([step, value]) => value * seconds.get(step))) / sum(points.map(([step]) => seconds.get(step)));
  }
  const has = (name) => usual(name).length > 0;
  const slow = during(run, true, "time/step");
  const which = slow.length > 8 ? `${slow.length} steps` : `step${slow.length > 1 ? "s" : ""} ${[...run.slow].join(", ")}`;
  const cost = `${duration(sum(slow))}, ${percent(sum(slow) / sum(all("time/step")))} of the run`;
  return el(
    "div",
    { class: "card" },
    el(
      "div",
      { class: "figures" },
      el("h3", { class: "figure name" }, run.name),
      figure(slow.length ? "a usual step" : "a step", duration(mean(usual("time/step")))),
      has("perf/tokens_per_second") && figure("tokens a second", number(rate("perf/tokens_per_second", "time/step"))),
      has("perf/sampled_tokens_per_second") && figure("while sampling", number(rate("perf/sampled_tokens_per_second", "time/sample"))),
      has("perf/peak_memory_gb") && figure("peak memory", `${number(highest(all("perf/peak_memory_gb")))} GB`),
      sum(all("train/staleness")) > 0 && figure("staleness, in steps", number(mean(all("train/staleness")))),
    ),
    phaseBar(run, false, longest),
    slow.length > 0 &&
      el(
        "details",
        {},
        el("summary", {}, `Slow, and counted apart: ${which} took ${cost}`),
        phaseBar(run, true, mean(slow)),
      ),
  );
}

function showTime(runs) {
  const timed = runs.filter((run) => run.metrics["time/step"]);
  const longest = highest(timed.map((run) => mean(during(run, false, "time/step"))));
  const cards = timed.map((run) => timeCard(run, longest));
  show(section("time"), heading("Where the time went"), cards.length ? cards : note("No step has been timed."));
}
