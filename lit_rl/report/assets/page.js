// The page's sections, from top to bottom.

const { layout, prefix, runs } = JSON.parse(section("data").textContent);
runs.forEach((run, place) => Object.assign(run, { colour: colour(place), slow: slowSteps(run.metrics["time/step"]) }));

/** A metric's name without its stage and its set. */
const statistic = (name) => name.replace(new RegExp(`^${prefix}`), "");

function runCard(run) {
  function change(name, share) {
    const values = valuesOf(run.metrics[name]);
    if (values.length < 2) return values.length > 0 && figure(name, number(values[0]));
    const ends = Math.max(1, Math.round(values.length * share));
    const label = ends > 1 ? `${name}, first and last ${ends} steps` : name;
    return figure(label, `${number(mean(values.slice(0, ends)))} → ${number(mean(values.slice(-ends)))}`);
  }
  const sets = Object.keys(run.metrics).filter((name) => /^(val|test)\/.+\//.test(name) && statistic(name) === "reward");
  const steps = highest([0, ...Object.values(run.metrics).map((points) => points.at(-1)[0])]);
  const planned = Number(run.settings["trainer.max_steps"]);
  const seconds = sum(valuesOf(run.metrics["time/step"]));
  const health = run.findings ? (run.findings.length ? String(run.findings.length) : "none") : "not watched";
  const about = [run.settings["model.class_path"]?.split(".").at(-1), run.settings["model.policy"]];
  return el(
    "div",
    { class: "card run" },
    el(
      "div",
      { class: "figures" },
      el("div", { class: "figure name" }, el("b", {}, runLabel(run)), el("span", {}, about.filter(Boolean).join(" · "))),
      change("val/reward", 0),
      change("train/reward", 0.1),
      ["supervised", "distillation"].map((term) => change(`train/losses/${term}`, 0.1)),
      figure("steps", planned > steps ? `${steps} of ${planned}` : steps),
      seconds > 0 && figure("in training steps", duration(seconds)),
      figure("health findings", health),
    ),
    sets.length > 0 && el("div", { class: "figures sets" }, sets.sort().map((name) => change(name, 0))),
    run.findings?.map(({ step, check, message }) =>
      el("p", { class: "finding" }, el("b", {}, `Step ${step}, ${check}. `), message),
    ),
  );
}

function showSettings() {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const differing = keys.filter((key) => new Set(runs.map((run) => run.settings[key])).size > 1);
  function table(title, rows, attributes) {
    const head = el("tr", {}, el("th"), runs.map((run) => el("th", {}, runLabel(run))));
    const body = rows.map((key) => el("tr", {}, el("td", {}, key), runs.map((run) => el("td", {}, run.settings[key] ?? "–"))));
    return el("details", attributes, el("summary", {}, title), el("div", { class: "card" }, el("table", {}, head, body)));
  }
  show(
    section("settings"),
    heading("Settings"),
    differing.length > 0 && table("Those that differ", differing, { open: "" }),
    keys.length ? table("All", keys, {}) : note("There is no config.yaml."),
  );
}

show(section("runs"), runs.map(runCard));
showCurves(runs, plannedCharts(runs, layout, statistic));
showEpisodes(runs);
showTime(runs);
showSettings();
