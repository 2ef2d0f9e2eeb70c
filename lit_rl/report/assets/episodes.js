// Groups of episodes, at an early step beside a late one. A control changes only what it must, and is never rebuilt,
// so that the focus and the reader's place stay.

/** Where each measure's colours saturate. One limit serves all of a run's steps, so early and late can be compared. */
function colourLimits(groups) {
  const turns = groups.flatMap(({ episodes }) => episodes.flatMap(({ turns }) => turns));
  const limits = {};
  for (const measure of Object.keys(MEASURES)) {
    const values = turns.flatMap(({ tokens }) => tokens[measure] ?? []).filter((value) => value != null);
    const sizes = Float64Array.from(values.filter(Boolean), Math.abs).sort();
    if (values.length) limits[measure] = sizes[Math.floor(sizes.length * 0.95)] ?? 1;
  }
  return limits;
}

/** What a group that is too large for the page is like as a whole. */
function omission(shown, rewards) {
  const scored = rewards.filter((reward) => reward != null);
  const facts = [
    scored.length && `rewards from ${number(highest(scored))} to ${number(lowest(scored))}, mean ${number(mean(scored))}`,
    scored.length < rewards.length && `${rewards.length - scored.length} unscored`,
  ];
  return note(`${shown} of ${rewards.length} episodes, spread from best to worst. The whole group: ${facts.filter(Boolean).join("; ")}.`);
}

function groupView({ episodes, rewards }, limits) {
  return el(
    "div",
    { class: rewards.length > 1 ? "group" : "group single" },
    task(episodes[0]),
    episodes.length < rewards.length && omission(episodes.length, rewards),
    el("div", { class: "members" }, episodes.map((episode, place) => episodeCard(episode, limits, place > 0 && episode.prompt))),
  );
}

/** A card, and what loads a run into it. It shows the run's step that is nearest to the one last `wanted`. */
function stepPane(label, wanted) {
  const picker = el("select", { "aria-label": `${label} step` });
  const body = el("div");
  function load(steps, limits) {
    const chosen = nearest(steps, wanted, ({ step }) => step);
    const failed = ({ groups }) => groups.some(({ episodes }) => episodes.some(({ failures }) => Object.keys(failures).length));
    show(picker, steps.map((each) => el("option", {}, `step ${each.step}`, failed(each) && " ▲ with a failure")));
    picker.selectedIndex = steps.indexOf(chosen);
    picker.onchange = () => {
      wanted = steps[picker.selectedIndex].step;
      draw(steps[picker.selectedIndex], limits);
    };
    draw(chosen, limits);
  }
  function draw({ groups, saved, entropy_threshold: threshold }, limits) {
    show(
      body,
      threshold != null && note([el("span", { class: "above" }, "underlined"), `: entropy ≥ ${number(threshold)}, the threshold`]),
      groups.length < saved && note(`${groups.length} of the ${saved} groups that were saved, those whose rewards differ most.`),
      el("div", { class: "groups" }, groups.map((group) => groupView(group, limits))),
    );
  }
  return { node: el("div", { class: "card pane" }, el("div", { class: "heading" }, el("h3", {}, label), picker), body), load };
}

function showEpisodes(allRuns) {
  const runs = allRuns.filter((run) => run.episodes.saved);
  if (!runs.length) {
    return show(section("episodes"), heading("Episodes"), note("No episodes were saved. The EpisodeLog callback saves them."));
  }
  let wanted = "entropy";
  let limits;
  const [early, late] = [stepPane("Early", 0), stepPane("Late", Number.MAX_SAFE_INTEGER)];
  const panes = el("div", { class: "panes" }, early.node, late.node);
  const [scale, leftOut] = [el("span", { class: "note scale" }), el("p", { class: "note" })];
  const buttons = Object.entries(MEASURES).map(([name, { label }]) => el("button", { name, click: () => paint(name) }, label));

  function paint(name) {
    wanted = name;
    const measure = name in limits ? name : "entropy";
    panes.dataset.measure = measure;
    for (const button of buttons) {
      button.disabled = !(button.name in limits);
      button.setAttribute("aria-pressed", button.name === measure);
    }
    const { signed, meaning } = MEASURES[measure];
    const limit = limits[measure];
    if (!limit) return show(scale); // demonstrations have no entropy
    const low = signed ? -limit : 0;
    const ramp = `linear-gradient(to right, ${[low, (low + limit) / 2, limit].map((value) => shade(value, measure, limit))})`;
    show(scale, `${meaning}: ${number(low, 2)}`, swatch(ramp), number(limit, 2));
  }
  function load({ episodes: { steps, saved } }) {
    limits = colourLimits(steps.flatMap(({ groups }) => groups));
    early.load(steps, limits);
    late.load(steps, limits);
    late.node.hidden = steps.length < 2;
    show(leftOut, steps.length < saved && `The page holds ${steps.length} of the ${saved} steps in episodes.jsonl.`);
    paint(wanted);
  }

  const options = runs.map((run) => el("option", {}, run.name));
  const picker = el("select", { "aria-label": "Run", change: () => load(runs[picker.selectedIndex]) }, options);
  show(
    section("episodes"),
    heading("Episodes", el("div", { class: "switch" }, buttons), allRuns.length > 1 && picker),
    el("div", { class: "heading" }, leftOut, scale),
    panes,
  );
  load(runs[0]);
}
