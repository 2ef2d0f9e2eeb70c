// Where the time went: all of it, and then the usual steps and the slow ones apart.

// Each with its label and its colour, which is not that of the first two runs.
const PHASES = {
  sync: ["sending weights", 7],
  sample: ["sampling", 2],
  wait: ["waiting", 6],
  reward: ["rewards", 4],
  score: ["scoring", 5],
  update: ["updates", 3],
};

/** The mean of some steps by phase, as a bar that is full at `longest` seconds. */
function phaseBar({ steps, seconds, phases }, longest) {
  const parts = Object.entries(PHASES)
    .map(([name, [label, hue]]) => [label, phases[name], colour(hue)])
    .filter(([, spent]) => spent > 0);
  parts.push(["the rest", Math.max(0, seconds - sum(Object.values(phases))), "var(--faint)"]);
  const bars = parts.map(([, spent, paint]) => el("i", { style: `width: ${(100 * spent) / steps / longest}%; background: ${paint}` }));
  const legend = parts.map(([label, spent, paint]) =>
    el("span", {}, swatch(paint), `${label} ${duration(spent / steps)} (${percent(spent / seconds)})`),
  );
  return [el("div", { class: "bar" }, bars), el("div", { class: "legend" }, legend)];
}

const aStep = ({ steps, seconds }) => seconds / steps;

function timeCard({ name, time: { all, usual, slow, rare, memory, staleness } }, longest) {
  const which = rare.length && rare.length <= 8 ? `step${rare.length > 1 ? "s" : ""} ${rare.join(", ")}` : `${counted(slow.steps)} steps`;
  const cost = `${duration(slow.seconds)}, ${percent(slow.seconds / all.seconds)} of the run`;
  const part = (label, spent) => [
    note(`${label}: ${duration(aStep(spent))}${spent.speed ? `, ${number(spent.speed)} tokens a second` : ""}`),
    phaseBar(spent, aStep(spent)),
  ];
  return el(
    "div",
    { class: "card" },
    el(
      "div",
      { class: "figures" },
      el("h3", { class: "figure name" }, name),
      figure("a step", duration(aStep(all))),
      slow.steps > 0 && figure("a usual step", duration(aStep(usual))),
      all.speed != null && figure("tokens a second", number(all.speed)),
      all.sampling != null && figure("while sampling", number(all.sampling)),
      memory != null && figure("peak memory", `${number(memory)} GB`),
      staleness > 0 && figure("staleness, in steps", number(staleness)),
    ),
    phaseBar(all, longest),
    slow.steps > 0 &&
      el("details", {}, el("summary", {}, `Slow: ${which} took ${cost}`), part("A usual step", usual), part("A slow step", slow)),
  );
}

function showTime(runs) {
  const timed = runs.filter((run) => run.time);
  const longest = highest(timed.map((run) => aStep(run.time.all)));
  const cards = timed.map((run) => timeCard(run, longest));
  show(section("time"), heading("Where the time went"), cards.length ? cards : note("No step has been timed."));
}
