// Which charts there are, where they go, and the controls that they share.

const HEADLINES = [
  ["Reward", "Supervised or distillation loss", "Entropy", "KL from the reference", "Completion length"],
  ["Reward by source", "Reward by validation set"],
];
const FOLDED = ["Failures", "Other"];

/** Every chart that has something to show. A statistic that no chart names gets one, for all its stages and sets. */
function plannedCharts(runs, layout, statistic) {
  const logged = [...new Set(runs.flatMap((run) => Object.keys(run.metrics)))].sort();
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
  // Several runs take the colours, so a chart is split where its metrics outnumber the dashes.
  return [...planned, ...others].flatMap((plan) =>
    chunks(plan.names, runs.length > 1 ? DASHES.length : Infinity).map((names) => ({ ...plan, names })),
  );
}

function showCurves(runs, planned) {
  const logged = runs.flatMap((run) => Object.values(run.metrics));
  const from = lowest(logged.map((points) => points[0][0]));
  const whole = { from, to: highest([from + 1, ...logged.map((points) => points.at(-1)[0])]) };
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
    const charts = plans.map(({ title, names }) => chart(title, names, runs, view, (from, to) => update({ from, to })));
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
