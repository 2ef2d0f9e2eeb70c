// Why episodes failed: the steps at which they did, and examples of each kind.

const LISTED_STEPS = 30;

function failureKind({ kind, saved, episodes }, limits) {
  const example = (episode) =>
    el(
      "div",
      { class: "example" },
      el("h3", {}, episode.failed_in === "val" ? `Validation at step ${episode.step}` : `Step ${episode.step}`),
      task(episode),
      episodeCard(episode, limits),
    );
  const title = kind[0].toUpperCase() + kind.slice(1);
  return el(
    "details",
    { class: "card kind", open: "" },
    el("summary", {}, title, el("span", { class: "note" }, ` · ${episodes.length} shown of ${counted(saved)} saved`)),
    el("div", { class: "examples" }, episodes.map(example)),
  );
}

function runFailures(run, named) {
  const { failures: kinds, kinds: total } = run.episodes;
  const marks = run.failures?.marks ?? [];
  const listed = marks.slice(0, LISTED_STEPS).map(([first, last, count]) => `${first}${last > first ? `–${last}` : ""}${count > 1 ? ` (${count})` : ""}`);
  const more = marks.length > LISTED_STEPS ? `, and others up to ${marks.at(-1)[1]}` : "";
  const limits = colourLimits(kinds);
  return [
    named && el("h3", {}, runLabel(run)),
    marks.length > 0 && note(`Episodes failed at step${marks.length > 1 ? "s" : ""} ${listed.join(", ")}${more}.`),
    !kinds.length && note("None of them was saved. The EpisodeLog callback saves some of each kind."),
    kinds.length < total && note(`These are the commonest ${kinds.length} of the ${total} kinds in episodes.jsonl.`),
    kinds.map((kind) => failureKind(kind, limits)),
  ];
}

function showFailures(allRuns) {
  const runs = allRuns.filter((run) => run.failures?.count || run.episodes.kinds);
  show(section("failures"), heading("Failures"), runs.map((run) => runFailures(run, allRuns.length > 1)));
  section("failures").hidden = document.querySelector('nav [href="#failures"]').hidden = !runs.length;
}
