// Which charts there are, where they go, and the controls that they share.

const STACKED = "Prompts by pass rate";
const HEADLINES = [
  ["Reward", "Supervised or distillation loss", "Entropy", "KL from the reference", "Completion length"],
  [STACKED, "Prompts by mean reward", "Reward by source", "Reward by validation set"],
];
const FOLDED = ["Failures", "Other"];

/** Every chart that has something to show. A statistic that no chart names gets one, for all its stages and sets. */
function plannedCharts(runs, layout, statistic) {
  const all = new Set(runs.flatMap((run) => Object.keys(run.metrics)));
  const isBound = (name, centre = name.replace(/_(low|high)$/, "")) => centre !== name && all.has(centre) && hasInterval(centre);
  const logged = [...all].filter((name) => !isBound(name)).sort();
  const planned = Object.entries(layout).flatMap(([topic, titles]) =>
    Object.entries(titles).map(([title, patterns]) => {
      const names = patterns.flatMap((pattern) => logged.filter((name) => new RegExp(`^${pattern}$`).test(name)));
      return { topic, title, names };
    }),
  );
  const rest = logged.filter((name) => !planned.some(({ names }) => names.includes(name)));
  const others = [...new Set(rest.map(statistic))]
    .sort()
    .map((title) => ({ topic: "Other", title, names: rest.filter((name) => statistic(name) === title) }));
  const subjects = subjectColours(runs);
  const plans = [...planned, ...others].flatMap((plan) => {
    if (plan.title === STACKED) {
      const own = (run) => ({ ...plan, ...stackedLines(plan.names, run), stacked: true, of: runs.length > 1 && run.name });
      return runs.filter((run) => plan.names.length && plan.names.every((name) => run.metrics[name])).map(own);
    }
    // Several runs take the colours, so a chart is split where its metrics outnumber the dashes.
    return chunks(plan.names, runs.length > 1 ? DASHES.length : Infinity).map((names) => ({ ...plan, ...styledLines(names, runs, subjects) }));
  });
  const stroke = (run) => (runs.length > 1 ? run.colour : "var(--warning)");
  const failures = runs.flatMap((run) => (run.failures?.marks ?? []).map(([first, last, count]) => ({ first, last, count, stroke: stroke(run) })));
  const marked = plans.find(({ title }) => HEADLINES[0].includes(title));
  return plans.map((plan) => (plan === marked ? { ...plan, failures } : plan));
}

function showCurves(runs, planned) {
  const begun = runs.filter((run) => Object.keys(run.metrics).length).map((run) => run.progress);
  const from = lowest(begun.map(({ first }) => first));
  const whole = { from, to: highest([from + 1, ...begun.map(({ last }) => last)]) };
  const view = { ...whole, smoothing: 0.03 };
  const drawers = [];
  const zoomOut = el("button", { id: "zoom", click: () => update(whole) });
  function update(change) {
    Object.assign(view, change);
    hideTip();
    zoomOut.hidden = view.from === whole.from && view.to === whole.to;
    show(zoomOut, `Steps ${view.from} to ${view.to} · show all`);
    drawers.forEach((draw) => draw());
  }
  function grid(plans) {
    const charts = plans.map((plan) => chart(plan, view, (from, to) => update({ from, to })));
    drawers.push(...charts.map(({ draw }) => draw));
    return charts.length > 0 && el("div", { class: "charts" }, charts.map(({ node }) => node));
  }

  const input = (event) => update({ smoothing: event.target.valueAsNumber });
  const slider = el("input", { type: "range", min: 0, max: 0.1, step: 0.005, value: view.smoothing, input });
  show(
    section("curves"),
    heading("Learning", el("span", { class: "note" }, "drag across a chart to zoom"), el("label", { class: "note" }, "smoothing", slider)),
    HEADLINES.map((titles) => grid(titles.flatMap((title) => planned.filter((plan) => plan.title === title)))),
    !planned.length && note("No metrics have been logged."),
    zoomOut,
  );
  const rest = planned.filter(({ title }) => !HEADLINES.flat().includes(title));
  const topics = [...new Set(rest.map(({ topic }) => topic))].map((topic) => {
    const members = rest.filter((member) => member.topic === topic);
    return el("details", FOLDED.includes(topic) ? {} : { open: "" }, el("summary", {}, topic), grid(members));
  });
  show(section("more"), heading("More metrics"), topics.length ? topics : note("There are none."));
  update({});
}
