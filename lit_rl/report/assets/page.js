// The page's sections, from top to bottom.

const { layout, prefix, runs } = JSON.parse(section("data").textContent);
runs.forEach((run, place) => {
  run.colour = colour(place);
  Object.assign(thumbnails, run.thumbnails);
  if (run.keeps_every_token) delete run.metrics["train/entropy_threshold"];
});

/** A metric's name without its stage and its set. */
const statistic = (name) => name.replace(new RegExp(`^${prefix}`), "");

function runCard(run) {
  const { progress, failures } = run;
  const change = ({ name, ends, means }) =>
    figure(ends > 1 ? `${name}, first and last ${ends} steps` : name, means.map((each) => number(each)).join(" → "));
  const planned = Number(run.settings["trainer.max_steps"]);
  const health = run.findings ? (run.findings.length ? String(run.findings.length) : "none") : "not watched";
  const about = [run.settings["model.class_path"]?.split(".").at(-1), run.settings["model.policy"]];
  const failed = failures?.count ? el("a", { class: "bad", href: "#failures" }, counted(failures.count)) : "none";
  const ways = Object.entries(failures?.ways ?? {});
  return el(
    "div",
    { class: "card run" },
    el(
      "div",
      { class: "figures" },
      el("div", { class: "figure name" }, el("b", {}, runLabel(run)), el("span", {}, about.filter(Boolean).join(" · "))),
      progress.changes.map(change),
      figure("steps", planned > progress.last ? `${progress.last} of ${planned}` : progress.last),
      run.time && figure("in training steps", duration(run.time.all.seconds)),
      progress.episodes > 0 && figure("training episodes", counted(progress.episodes)),
      failures && figure("failed episodes", failed),
      figure("health findings", health),
    ),
    progress.sets.length > 0 && el("div", { class: "figures row sets" }, progress.sets.map(change)),
    ways.length > 0 && el("div", { class: "figures row ways" }, ways.map(([way, count]) => figure(way, counted(count)))),
    run.findings?.map(({ step, check, message }) =>
      el("p", { class: "finding" }, el("b", {}, `Step ${step}, ${check}. `), message),
    ),
  );
}

/** A dotted name or a path, which may break between its parts and never inside a word or a number. */
const breakable = (text) => text.split(/(?<=\/|\.(?!\d))/).map((part, place) => [place > 0 && el("wbr"), part]);

function showSettings() {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const differing = keys.filter((key) => new Set(runs.map((run) => run.settings[key])).size > 1);
  function table(title, rows, attributes) {
    const head = el("tr", {}, el("th"), runs.map((run) => el("th", {}, runLabel(run))));
    const cell = (text) => el("td", {}, breakable(text));
    const body = rows.map((key) => el("tr", {}, cell(key), runs.map((run) => cell(run.settings[key] ?? "–"))));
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
showFailures(runs);
showTime(runs);
showSettings();
